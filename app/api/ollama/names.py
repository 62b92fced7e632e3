"""Model names as Ollama spells them: with a tag, in any letter case, and with the Hub's host."""

from collections.abc import Collection

from app.core.errors import ModelNotFoundError
from app.hub.sources import parse_hub
from app.pool.names import Target
from app.pool.pool import Pool

_DEFAULT_TAG = ":latest"
HUB_HOSTS = ("hf.co/", "huggingface.co/")
_HOSTS = ("registry.ollama.ai/", "library/", *HUB_HOSTS)


def as_listed(pool: Pool, name: str) -> str:
    """Clients look in the list for the name that they pulled, which has the Hub's host."""
    if (source := parse_hub(name)) and source.uri == pool.resolve(name).settings.source:
        name = HUB_HOSTS[0] + name
    return name if ":" in name else name + _DEFAULT_TAG


def pool_name(target: Target) -> str:
    """The name under which the pool knows a model together with its adapter."""
    return f"{target.id}:{target.adapter}" if target.adapter else target.id


async def find_model(pool: Pool, name: str, allowed: Collection[str] | None = None) -> Target:
    try:
        return await pool.choose(respelt(pool, name), "generate", allowed)
    except ModelNotFoundError as error:
        # The pool has looked through its folders meanwhile, and may have found the model.
        if (found := respelt(pool, name)) != name:
            return await pool.choose(found, "generate", allowed)
        # Ollama's errors have no code, so its clients look for this phrase.
        raise ModelNotFoundError(f"model not found. {error.message}", param="model") from None


def respelt(pool: Pool, name: str) -> str:
    """The pool's spelling of a name, or the name itself if the pool has none."""
    names = pool.names()
    if name in names:
        return name
    wanted = _canonical(name)
    return next((each for each in names if _canonical(each) == wanted), name)


def _canonical(name: str) -> str:
    name = name.lower().removesuffix(_DEFAULT_TAG)
    for host in _HOSTS:
        name = name.removeprefix(host)
    return name
