"""Moves the pin of llama-cpp-python, and says how that version differs from the installed one.

It compiles nothing but assertions. Its status is 1 if a declaration in `private.py` must change.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from textwrap import fill

from app.llama import head_files, private
from scripts import assertions
from scripts.native import PACKAGE, Native
from scripts.toolchain import SetupError, Toolchain, exit_without_traceback

# Each file that holds the version, and what comes just before it there.
PINS = {
    "pyproject.toml": f'"{PACKAGE}==',
    "requirements.lock": f"\n{PACKAGE}==",
    "app/llama/private.py": '\nVERSION = "',
}
_VERSION = r"\d[\w.]*"
_COMMENT_OR_DIRECTIVE = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*#[^\n]*", re.DOTALL | re.MULTILINE)


def move_pin(root: Path, version: str) -> None:
    texts = {}
    for name, before in PINS.items():
        pin = re.escape(before) + _VERSION
        texts[name], count = re.subn(pin, before + version, (root / name).read_text())
        if count != 1:
            raise SetupError(f"{name} should pin {PACKAGE} once, and does so {count} times.")
    for name, text in texts.items():
        (root / name).write_text(text)


def lists(source: Path) -> dict[str, set[str]]:
    """What a llama.cpp tree supports, by the names that GGUF files and Corral use."""

    def find(files: str, pattern: str) -> set[str]:
        texts = (path.read_text() for path in source.glob(files))
        return {name for text in texts for name in re.findall(pattern, text)}

    # A graph's file is named for its architecture, give or take the punctuation.
    graphs = source.glob("src/models/*.cpp")
    heads = {_letters(path.stem) for path in graphs if "DECODER_MTP" in path.read_text()}
    architectures = find("src/llama-arch.cpp", r'\{ LLM_ARCH_\w+, +"([\w.-]+)"')
    return {
        "Architectures": architectures,
        "Architectures with an MTP head": {a for a in architectures if _letters(a) in heads},
        "Projectors": find("tools/mtmd/*.h", r'\{ PROJECTOR_TYPE_\w+, +"([^"]+)"'),
        "Classes of memory": find(
            "src/*.h", r"class (\w+) : public llama_(?:memory|kv_cache)(?!\w*context)"
        ),
    }


def compare_lists(old: Path, new: Path) -> Iterator[str]:
    before, after = lists(old), lists(new)
    for title, names in after.items():
        if not names:
            yield f"{title}: none were found, so scripts/bump.py must learn where they are now."
        elif names == before[title]:
            yield f"{title}: the same {len(names)}."
        else:
            yield from _listed(f"{title}, new", names - before[title])
            yield from _listed(f"{title}, gone", before[title] - names)
    yield from _listed(
        "Remove from app/llama/head_files.py",
        head_files.ARCHITECTURES - after["Architectures with an MTP head"],
    )
    yield from _listed(
        "Add to MEMORY_CLASSES in app/llama/private.py",
        after["Classes of memory"] - private.MEMORY_CLASSES.keys(),
    )


def explain(failed: list[assertions.Assertion], old: Path, new: Path) -> Iterator[str]:
    """Each subject, with what no longer holds, and a function's declaration in both trees."""
    before, after = _headers(old), _headers(new)
    for subject in dict.fromkeys(each.subject for each in failed):
        parts = [each.part for each in failed if each.subject == subject]
        if not all(re.search(rf"\b{name}\b", after) for name in subject.split("::")):
            yield f"  {subject} is gone."
        elif declared := _declaration(subject, before):
            yield f"  {subject} has another signature."
            yield f"    was: {declared}"
            yield f"    now: {_declaration(subject, after) or 'not declared'}"
        else:
            yield _wrapped(f"  {subject} differs in {', '.join(parts)}.")


def _headers(source: Path) -> str:
    paths = (path for folder in assertions.FOLDERS for path in sorted(source.glob(f"{folder}/*.h")))
    return _COMMENT_OR_DIRECTIVE.sub("", "\n".join(path.read_text() for path in paths))


def _declaration(function: str, headers: str) -> str | None:
    owner, _, name = function.rpartition("::")
    if owner:
        headers = headers.partition(f"class {owner} :")[2].partition("\n};")[0]
    for statement in re.split(r"[;{}]", headers):
        if name in statement and re.search(rf"[\s*&]{name}\s*\(", statement):
            return re.sub(r"\w+_API ", "", " ".join(statement.split())).replace("( ", "(")
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _listed(title: str, names: Iterable[str]) -> list[str]:
    return [_wrapped(f"{title}: {', '.join(sorted(names))}.")] if names else []


def _wrapped(text: str) -> str:
    return fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)


def _source(version: str) -> Path:
    return Native(Path(sys.executable), version, Toolchain.for_backend("cpu")).source()


def bump(root: Path, version: str) -> bool:
    """Whether `private.py` still holds."""
    if not re.fullmatch(_VERSION, version):
        raise SetupError(f"Name a version of {PACKAGE}, as in `make bump VERSION=1.2.3`.")
    installed = metadata.version(PACKAGE)
    old, new = _source(installed), _source(version)
    ours, theirs = assertions.of_private(), assertions.of_bindings()
    failed = assertions.failures(dict.fromkeys(ours + theirs), new)
    print(f"{PACKAGE} {version}, against {installed}, which is installed:")
    for title, checked in (
        ("app/llama/private.py", ours),
        ("What app/llama uses of the bindings", [each for each in theirs if each not in ours]),
    ):
        broken = [each for each in checked if each in failed]
        print(f"\n{title}: {len(checked) - len(broken)} of {len(checked)} assertions hold.")
        for line in explain(broken, old, new):
            print(line)
    print("", *compare_lists(old, new), sep="\n")
    move_pin(root, version)
    print(
        f'\nThe pin is now {version}. "A new llama.cpp" in docs/contributing.md has the next steps.'
    )
    return not set(ours) & set(failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    version = parser.parse_args().version
    with exit_without_traceback():
        if not bump(Path(__file__).resolve().parent.parent, version):
            raise SetupError("app/llama/private.py must be changed for this version; see above.")


if __name__ == "__main__":
    main()
