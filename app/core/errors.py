"""One exception tree. Each dialect renders it in its own envelope."""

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
    default_code = "context_length_exceeded"

    @classmethod
    def of(cls, limit: int, tokens: int | str, param: str | None = None) -> "ContextOverflowError":
        # LiteLLM matches the first phrase and LangChain the last.
        return cls(
            f"This model's maximum context length is {limit} tokens. "
            f"Your request has {tokens} tokens and exceeds the context window.",
            param=param,
        )


class TooLargeError(InvalidRequestError):
    default_code = "request_too_large"


class UploadTimeoutError(InvalidRequestError):
    default_code = "upload_timeout"


class UnauthorizedError(CorralError):
    default_code = "invalid_api_key"


class ForbiddenError(CorralError):
    default_code = "forbidden"


class NotFoundError(CorralError):
    default_code = "not_found"


class ModelNotFoundError(NotFoundError):
    default_code = "model_not_found"


class TransientError(CorralError):
    """The same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, *, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverloadedError(TransientError):
    """A queue, or a key's share of the server, is full."""

    default_code = "overloaded"


class UnavailableError(TransientError):
    """The server is draining, or a model is waiting out a restart delay."""

    default_code = "unavailable"


class ModelLoadError(CorralError):
    """A model cannot be loaded, and retrying at once will not help."""

    default_code = "model_load_failed"


class OutOfMemoryError(ModelLoadError):
    """A load that might succeed with less."""


class WarmUpError(OutOfMemoryError):
    """The first passes failed. A GPU's pools grow during them, so memory is the usual cause."""

    @classmethod
    def of(cls, cause: str) -> "WarmUpError":
        return cls(
            f"The warm-up failed: {cause} If memory ran out, lower `micro_batch_size`, `context` "
            "or pool.memory_budget. If a GPU is at fault, leave it out of `devices`."
        )


class SourceError(ModelLoadError):
    """A source cannot be found, downloaded or converted."""


class WorkerError(CorralError):
    """A worker died, hung or failed a step while it held the request."""

    default_code = "worker_failed"
