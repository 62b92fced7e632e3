"""Which files of a repository or folder make up a model, judged by their names alone."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from pathlib import Path, PurePosixPath

from app.core.errors import SourceError
from app.core.loading import ModelFiles

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:ud-|i1-)?"
    r"(?:[it]?q\d(?:_[a-z0-9]{1,3}(?![a-z0-9]))*|bf16|fp?16|fp?32|(?:mx|nv)fp4(?:_moe)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(r"model((\.safetensors)?-\d{5}-of-\d{5})?\.safetensors")
# What publishers add to a quantisation's name to say how they made it.
_RECIPE = re.compile(r"^(?:UD|i1)-|_MOE$")
_FLOATS = ("F16", "BF16", "F32")
_MODEL_ORDER = (
    *("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q4_K_XL", "Q4_K_L", "Q4_K", "IQ4_XS", "IQ4_NL", "Q4_1"),
    *("Q5_K_M", "Q5_K_XL", "Q5_K_S", "Q5_0", "Q6_K", "Q6_K_XL", "Q8_0", "Q8_K_XL", *_FLOATS),
)
_PROJECTOR_ORDER = ("F16", "BF16", "Q8_0", "F32")
# "MTP" later in a name marks a whole model that has a head in it.
_HEAD_PREFIX = "mtp-"
_DRAFTER_PREFIXES = (_HEAD_PREFIX, "eagle3-", "dflash-", "dspark-")
_DRAFTER_WORD = re.compile(r"(?<![a-z0-9])(?:eagle3|dflash|dspark)(?![a-z0-9])", re.IGNORECASE)


@dataclass(frozen=True)
class GgufFiles:
    """The names of a model's GGUF parts, in order, and of any projector and MTP head."""

    parts: tuple[str, ...]
    projector: str | None
    head: str | None = None

    @property
    def names(self) -> list[str]:
        return [*self.parts, *filter(None, (self.projector, self.head))]

    def at(self, path_of: Callable[[str], Path], configs: Iterable[str]) -> ModelFiles:
        projector, head = (name and str(path_of(name)) for name in (self.projector, self.head))
        config_paths = tuple(str(path_of(name)) for name in configs)
        return ModelFiles(str(path_of(self.parts[0])), projector, head, config_paths)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_head(name: str) -> bool:
    """Whether it is a side file with a model's multi-token-prediction head."""
    return is_gguf(name) and stem(name).lower().startswith(_HEAD_PREFIX)


def is_drafter(name: str) -> bool:
    """Whether it is a side file of any kind that drafts for a model."""
    return stem(name).lower().startswith(_DRAFTER_PREFIXES)


def is_importance_matrix(name: str) -> bool:
    """A model that was quantised with one may say so too, as x-Q4_K_M-imatrix.gguf does."""
    own = stem(name).lower()
    is_quantized = quantization(name) not in ("", *_FLOATS)
    return own.startswith("imatrix") or ("imatrix" in own and not is_quantized)


def stem(name: str) -> str:
    """A file's name without its folder, part number or extension."""
    return PurePosixPath(_PART.sub("", name)).stem


def quantization(name: str) -> str:
    """The quantisation that a name mentions last, in its usual spelling; empty if none."""
    labels: list[str] = _QUANTIZATION.findall(name)
    return re.sub(r"^FP", "F", labels[-1].upper()).replace("I1-", "i1-") if labels else ""


def models(names: Sequence[str]) -> list[str]:
    """The GGUFs that can be served, each by its first part."""
    first_parts = {numbered_parts(name)[0] for name in names if is_gguf(name)}
    whole = {(PurePosixPath(n).parent, stem(n)) for n in first_parts if not _PART.search(n)}

    def is_second_copy(name: str) -> bool:
        """Some repositories have one file both whole and split, beside it or in a subfolder."""
        folders = PurePosixPath(name).parents[: 2 if quantization(name.rpartition("/")[0]) else 1]
        return bool(_PART.search(name)) and any((each, stem(name)) in whole for each in folders)

    found = sorted(n for n in first_parts if not _is_accessory(n) and not is_second_copy(n))
    # Beside another model, a name such as x-DFlash-BF16 is that of its drafter.
    return [name for name in found if not _DRAFTER_WORD.search(stem(name))] or found


class Listing:
    """The names in a folder, indexed so that finding one model's files does not read them all."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = frozenset(names)
        # Whether every GGUF that can be served is a quantisation of the same model.
        self.is_one_model = len({_family(name) for name in models(names)}) == 1
        heads = sorted(name for name in names if is_head(name) and not _PART.search(name))
        self._heads = _by_family(heads)
        self._projectors = _by_family(filter(_is_projector, names))

    def files_of(self, model: str, origin: str) -> GgufFiles:
        """Every part of a model, with the side files that belong to it."""
        whole = parts(model, self.names, origin)
        first = whole[0]
        head = self._best(first, self._heads, (quantization(first), *_MODEL_ORDER))
        return GgufFiles(whole, self._best(first, self._projectors, _PROJECTOR_ORDER), head)

    def _best(self, model: str, families: dict[str, list[str]], order: Sequence[str]) -> str | None:
        """A side file that is named after the model, or that has no other model to belong to."""
        if not families or _is_accessory(model):
            return None
        others = chain.from_iterable(families.values()) if self.is_one_model else ()
        candidates = families.get(_family(model)) or others
        return min(candidates, key=lambda name: _rank(name, order), default=None)


def parts(name: str, names: Collection[str], origin: str) -> tuple[str, ...]:
    """Every part of the file that `name` belongs to."""
    expected = numbered_parts(name)
    if missing := [part for part in expected if part not in names]:
        raise SourceError(f"A split model in {origin} lacks {_listed(missing)}. Get every part.")
    return expected


def choose(names: Sequence[str], selector: str, origin: str) -> GgufFiles | None:
    """The GGUF files that a selector asks for, or None if safetensors must be converted."""
    available = models(names)
    matches = matching(names, selector) if selector else _preferred(available)
    if len(matches) > 1:
        raise SourceError(
            f"{origin} holds several models that fit: {_listed(matches)}. "
            f"Name one, as in {origin}:{matches[0]}."
        )
    if matches:
        return Listing(names).files_of(matches[0], origin)
    convertible = not is_gguf(selector) and any(map(_WEIGHTS.fullmatch, names))
    if convertible or not available:
        return None
    options = available if is_gguf(selector) else [quantization(n) or n for n in available]
    raise SourceError(f"{origin} has no {selector}. {suggest(selector, options)}")


def safetensors(names: Sequence[str], origin: str) -> tuple[str, ...]:
    """Return the names of the safetensors files to convert."""
    weights = [name for name in names if _WEIGHTS.fullmatch(name)]
    if not weights:
        raise SourceError(
            f"{origin} holds no GGUF model and no model.safetensors. "
            "Use a GGUF build: https://huggingface.co/models?library=gguf"
        )
    shards = parts(max(weights), names, origin)
    # gpt-oss counts its shards from zero.
    zeroth = shards[0].replace("-00001-of-", "-00000-of-")
    return (zeroth, *shards) if zeroth in weights and zeroth not in shards else shards


def suggest(typed: str, options: Sequence[str]) -> str:
    by_folded = {option.casefold(): option for option in options}
    close = get_close_matches(typed.casefold(), by_folded, n=1)
    guess = f"Did you mean {by_folded[close[0]]}? " if close else ""
    return f"{guess}The choices are {_listed(list(by_folded.values()))}."


def matching(names: Sequence[str], selector: str) -> list[str]:
    """Return the GGUFs that a selector names, by the most exact rule that finds any."""
    wanted = selector.casefold()
    files = [name for name in names if is_gguf(name)]
    available = models(names)
    label = quantization(selector) if _QUANTIZATION.fullmatch(selector) else None
    closest_first = (
        [name for name in files if name.casefold() == wanted],
        [name for name in files if PurePosixPath(name).name.casefold() == wanted],
        [name for name in available if stem(name).casefold() == wanted],
        [name for name in available if quantization(name) == label],
        [name for name in available if _RECIPE.sub("", quantization(name)) == label],
    )
    return next(filter(None, closest_first), [])


def selectors(names: Sequence[str], model: str) -> list[str]:
    """The ways to ask for this model and no other, shortest first."""
    label = quantization(model)
    return [label, model] if label and matching(names, label) == [model] else [model]


def _by_family(names: Iterable[str]) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(_family(name), []).append(name)
    return families


def _preferred(available: Sequence[str]) -> list[str]:
    best = min((_rank(name, _MODEL_ORDER) for name in available), default=None)
    return [name for name in available if _rank(name, _MODEL_ORDER) == best]


def _rank(name: str, order: Sequence[str]) -> tuple[int, bool]:
    """A quantisation ranks just behind the plain one of its kind."""
    label = quantization(name)
    plain = label if label in order else _RECIPE.sub("", label)
    return (order.index(plain), plain != label) if plain in order else (len(order), False)


def numbered_parts(name: str) -> tuple[str, ...]:
    """The names that the parts of a split file must have, whether or not they exist."""
    match = _PART.search(name)
    if match is None or not int(match[2]):
        return (name,)
    count = match[2]
    return tuple(_PART.sub(f"-{part + 1:05}-of-{count}", name) for part in range(int(count)))


def _is_projector(name: str) -> bool:
    return is_gguf(name) and "mmproj" in stem(name).lower()


def _is_accessory(name: str) -> bool:
    return _is_projector(name) or is_drafter(name) or is_importance_matrix(name)


def _family(name: str) -> str:
    """Return the part of a name that a model's quantisations and its side files have in common."""
    return re.sub(r"^mtp-|mmproj|[\W_]", "", _QUANTIZATION.sub("", stem(name)).casefold())


def _listed(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
