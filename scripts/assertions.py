"""Compiles what Corral's ctypes declarations say against llama.cpp's own headers.

The assertions are written from the declarations, so there is no second list to keep. They cover
all of `app/llama/private.py`, and each part of the installed bindings that `app/llama` names.
"""

import ctypes
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp import mtmd_cpp

from app.llama import private
from scripts.toolchain import SetupError

FOLDERS = ("include", "ggml/include", "src", "tools/mtmd")
_HEADERS = (
    *("ggml-backend.h", "ggml-rpc.h", "gguf.h", "llama.h", "mtmd.h", "mtmd-helper.h"),
    *("llama-ext.h", "llama-kv-cache-dsa-iswa.h", "llama-memory-hybrid-iswa.h"),
)
_PRELUDE = Path(__file__).with_name("assertions.h")
_CONSTANT = re.compile(r"(GGML|LLAMA|MTMD)_\w+")
_PLAIN: dict[Any, str] = {
    None: "void",
    ctypes.c_bool: "bool",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_char_p: "Pointer<Integer<1>>",
    ctypes.c_void_p: "Address",
    # The bindings declare some opaque handles so.
    ctypes.POINTER(ctypes.c_void_p): "Address",
}


class Assertion(NamedTuple):
    """A C++ condition on a function, struct or constant, and which part of that it is about."""

    subject: str
    part: str
    condition: str


def of_private() -> list[Assertion]:
    assumed = [
        Assertion(subject, condition, condition)
        for subject, conditions in private.ASSUMPTIONS.items()
        for condition in conditions
    ]
    return [*of(vars(private)), *assumed]


def of_bindings() -> list[Assertion]:
    code = "".join(path.read_text() for path in Path(private.__file__).parent.glob("*.py"))
    words = set(re.findall(r"\w+", code))
    published = vars(mtmd_cpp) | vars(llama_cpp.llama_cpp)
    # Some members of an enumeration are looked up by its prefix.
    prefixes = tuple(re.findall(r'"((?:LLAMA|GGML|MTMD)_[A-Z_]+)"', code))
    words |= {n for n in published if n.startswith(prefixes) and not n.endswith("_COUNT")}
    return of({name: each for name, each in published.items() if name in words})


def of(declarations: Mapping[str, object]) -> list[Assertion]:
    return list(dict.fromkeys(each for item in declarations.items() for each in _about(*item)))


def failures(assertions: Iterable[Assertion], source: Path) -> list[Assertion]:
    """Those that do not hold in this llama.cpp tree, or that name something which it lacks."""
    pending = list(assertions)
    failed: list[Assertion] = []
    # A compiler may give up after some errors, so only a clean run shows that the rest hold.
    while lines := _lines_in_error(pending, source):
        failed += [each for line, each in enumerate(pending, 1) if line in lines]
        pending = [each for line, each in enumerate(pending, 1) if line not in lines]
    return failed


def _lines_in_error(assertions: list[Assertion], source: Path) -> set[int]:
    program = [
        *(f'#if __has_include("{name}")\n#include "{name}"\n#endif' for name in _HEADERS),
        _PRELUDE.read_text(),
        '#line 1 "assertions"',
        *(f"static_assert({each.condition});" for each in assertions),
    ]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    includes = [f"-I{source / folder}" for folder in FOLDERS]
    command = [*compiler, "-std=c++17", "-fsyntax-only", "-w", *includes, "-xc++", "-"]
    try:
        done = subprocess.run(
            command,
            input="\n".join(program),
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
        )
    except FileNotFoundError:
        raise SetupError(f"{compiler[0]} was not found. Install it, or name one in CXX.") from None
    lines = set(map(int, re.findall(r"^assertions:(\d+):\d+: error", done.stderr, re.MULTILINE)))
    if done.returncode and not lines:
        raise SetupError(f"The headers in {source} do not compile:\n{done.stderr[:2000]}")
    return lines


def _about(name: str, declared: Any) -> Iterator[Assertion]:
    if isinstance(declared, private.Function):
        # An operator is the language's own, and has overloads.
        if not declared.name.startswith("operator "):
            yield from _about_function(declared.name, declared.types)
    elif isinstance(declared, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        yield from _about_function(name, (declared.restype, *declared.argtypes))
    elif isinstance(declared, int) and _CONSTANT.fullmatch(name):
        yield Assertion(name, "its value", f"{name} == {declared}")
    else:
        yield from _about_struct(declared)


def _about_function(name: str, types: tuple[Any, ...]) -> Iterator[Assertion]:
    ours = ", ".join(map(_spell, types))
    yield Assertion(name, "its signature", f"fits<Types<{ours}>, decltype(types(&{name}))>")
    for each in types:
        yield from _about_struct(each)


def _about_struct(struct: Any) -> Iterator[Assertion]:
    if _is(struct, ctypes._Pointer):
        yield from _about_struct(struct._type_)
    if not (_is(struct, ctypes.Structure) and hasattr(struct, "_fields_")):
        return
    name, size = _spell(struct).removeprefix("struct "), ctypes.sizeof(struct)
    if issubclass(struct, private.MapResult):
        if struct is not private.MapResult:
            yield Assertion(name, "its size", f"sizeof({name}) <= {size}")
        return
    original, start = _spell(struct), getattr(struct, "start", "0")
    if getattr(struct, "is_whole", True):
        yield Assertion(name, "its size", f"sizeof({original}) == {start} + {size}")
    for field, kind in struct._fields_:
        if field:
            place = getattr(struct, field).offset
            yield Assertion(
                name,
                field,
                f"offsetof(Just<{original}>, {field}) == {start} + {place}"
                f" && fits<{_spell(kind)}, decltype(Just<{original}>::{field})>",
            )


def _spell(kind: Any) -> str:
    """A C++ type, or one of the patterns in `assertions.h`."""
    if isinstance(kind, str):
        return kind
    if kind in _PLAIN:
        return _PLAIN[kind]
    if _is(kind, ctypes.Structure):
        return str(getattr(kind, "c_name", kind.__name__))
    if _is(kind, ctypes._Pointer):
        return f"Pointer<{_spell(kind._type_)}>"
    if _is(kind, ctypes.Array):
        return f"Bytes<{ctypes.sizeof(kind)}>"
    if _is(kind, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return f"Callback<{', '.join(map(_spell, (kind._restype_, *kind._argtypes_)))}>"
    return f"Integer<{ctypes.sizeof(kind)}>"


def _is(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
