"""Other servers' routes that Corral does not have. Each is refused with what to do instead."""

from app.core.errors import InvalidRequestError, NotFoundError

_CONFIGURE = "Add a [models.NAME] table to the configuration, or create the model with Ollama."
_LOCAL = "It runs local models only, and has no account at ollama.com."
_OLLAMA = {
    "create": _CONFIGURE,
    "blobs": f"`ollama create` needs them. {_CONFIGURE}",
    "copy": "Give the model `aliases` in its configuration.",
    "push": "Upload the model with Ollama, or to the Hugging Face Hub.",
    "me": f"`ollama push` and `ollama signin` need it. {_LOCAL}",
    **dict.fromkeys(("signout", "web_search", "web_fetch"), _LOCAL),
}
_NO_AUDIO = "Corral serves no audio. Use a speech server, such as whisper.cpp's, beside it."
# By the first part of the path, after any /v1.
_OTHERS = {
    **dict.fromkeys(("audio", "tts", "realtime"), _NO_AUDIO),
    **dict.fromkeys(("images", "videos"), "Corral makes no images or videos."),
    "slots": "Corral has no slots: it finds, saves and restores cached prefixes by itself. "
    "See /admin/requests for what is running.",
    "lora-adapters": "Corral has no 'lora-adapters'. Ask for the model 'NAME:ADAPTER'.",
}
_ADMIN = "Corral loads a model when a request names it. To manage models, use /admin/models."
_POSTS = {
    "props": "Corral's 'props' cannot be changed. Edit its configuration, and reload that.",
    **dict.fromkeys(("models", "models/load", "models/unload"), _ADMIN),
}


def refuse_unserved(method: str, path: str) -> None:
    """Call it before reading the body, which may be a large upload and no JSON."""
    rest = path.removeprefix("/v1").removeprefix("/")
    first, second, *_ = *rest.split("/"), ""
    if first == "api" and second in _OLLAMA and method == "POST":
        message = f"Corral does not support '{second}'. {_OLLAMA[second]}"
        raise InvalidRequestError(message, code="unsupported_parameter")
    if advice := _OTHERS.get(first) or (method == "POST" and _POSTS.get(rest)):
        raise NotFoundError(advice)
