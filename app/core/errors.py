"""The server's exceptions. Each dialect writes them in its own error envelope."""

from typing import ClassVar


class CorralError(Exception):
    """A failure whose message names the cause and the fix, and never quotes a prompt."""

    default_code: ClassVar[str | None] = None

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.default_code


class ConfigError(CorralError):
    """The operator's flags, variables or file are wrong."""


class InvalidRequestError(CorralError):
    """The request cannot succeed as it was sent."""


class ContextOverflowError(InvalidRequestError):
    """The prompt does not fit into the model's context."""

    default_code = "context_length_exceeded"
    # The context and the prompt's length, if that was counted.
    sizes: tuple[int, int] | None = None

    @classmethod
    def of(cls, limit: int, tokens: int | str, param: str | None = None) -> "ContextOverflowError":
        # LiteLLM matches the first phrase and LangChain the last.
        error = cls(
            f"This model's maximum context length is {limit} tokens. "
            f"Your request has {tokens} tokens and exceeds the context window.",
            param=param,
        )
        error.sizes = (limit, tokens) if isinstance(tokens, int) else None
        return error


class TooLargeError(InvalidRequestError):
    """The request exceeds a limit on its size."""

    default_code = "request_too_large"


class UploadTimeoutError(InvalidRequestError):
    """The request's body stopped arriving."""

    default_code = "upload_timeout"


class UnauthorizedError(CorralError):
    """The request has no API key that the server knows."""

    default_code = "invalid_api_key"


class ForbiddenError(CorralError):
    """The request's key or origin may not use this route."""

    default_code = "forbidden"


class NotFoundError(CorralError):
    """The route, or the thing that the request names, does not exist."""

    default_code = "not_found"


class ModelNotFoundError(NotFoundError):
    """No configured model has the name that the request gives."""

    default_code = "model_not_found"


class TransientError(CorralError):
    """The same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, *, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverloadedError(TransientError):
    """A queue, or a key's share of the server, is full."""

    default_code = "overloaded"


class BudgetSpentError(TransientError):
    """A key has used its tokens for the day. The limit lifts in `retry_after` seconds."""

    default_code = "insufficient_quota"


class UnavailableError(TransientError):
    """The server is draining, or a model is waiting out a restart delay."""

    default_code = "unavailable"


class ModelLoadError(CorralError):
    """A model cannot be loaded, and retrying at once will not help."""

    default_code = "model_load_failed"


class OutOfMemoryError(ModelLoadError):
    """A load ran out of memory, and might succeed with smaller settings."""


class WarmUpError(OutOfMemoryError):
    """The warm-up failed. A GPU's memory pools grow during it, so memory is the usual cause."""

    @classmethod
    def of(cls, cause: str) -> "WarmUpError":
        return cls(
            f"The warm-up failed: {cause} If memory ran out, lower `micro_batch_size`, `context` "
            "or pool.memory_budget. If a GPU is at fault, leave it out of `devices`."
        )


class SourceError(ModelLoadError):
    """A source cannot be found, downloaded or converted."""


class UnloadableError(SourceError):
    """A download arrived as it was published, but cannot be loaded."""


class WorkerError(CorralError):
    """A worker died, hung or failed a step while it held the request."""

    default_code = "worker_failed"
