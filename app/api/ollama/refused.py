"""The routes of Ollama's that Corral does not have. Each is refused with what to do instead."""

from collections.abc import Awaitable, Callable

from app.api.ollama.router import ollama_router
from app.core.errors import InvalidRequestError

router = ollama_router()

_CONFIGURE = "Add a [models.NAME] table to the configuration, or create the model with Ollama."
_LOCAL = "It runs local models only, and has no account at ollama.com."
_ADVICE = {
    "create": _CONFIGURE,
    "blobs/{digest}": f"`ollama create` needs them. {_CONFIGURE}",
    "copy": "Give the model `aliases` in its configuration.",
    "push": "Upload the model with Ollama, or to the Hugging Face Hub.",
    "me": f"`ollama push` and `ollama signin` need it. {_LOCAL}",
    **dict.fromkeys(("signout", "web_search", "web_fetch"), _LOCAL),
}


def _refusal(path: str, advice: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise InvalidRequestError(
            f"Corral does not support '{path.partition('/')[0]}'. {advice}",
            code="unsupported_parameter",
        )

    return refuse


for _path, _advice in _ADVICE.items():
    router.post(f"/{_path}", include_in_schema=False)(_refusal(_path, _advice))
