"""What is remembered of past prompts in order to explain a cache miss: hashes, and never text."""

from collections import deque

from msgspec import Struct

# About 250 prompts of 32,000 tokens.
_MAX_BYTES = 2**21
_MAX_RECORDS = 2048


class PromptRecord(Struct, frozen=True, array_like=True):
    """The hashes of one prompt. Each depends on the API key, so no other key can match it."""

    # 64-bit hashes of prefixes and of sampled passages.
    hashes: bytes
    # The hash of the prefix that ends with the last message.
    end: int


class PromptLog:
    """A model's newest records. The front keeps them, and hands them to each new worker."""

    def __init__(self) -> None:
        self._records: deque[PromptRecord] = deque()
        self._bytes = 0

    @property
    def records(self) -> tuple[PromptRecord, ...]:
        return tuple(self._records)

    def add(self, record: PromptRecord) -> None:
        self._records.append(record)
        self._bytes += len(record.hashes)
        while self._bytes > _MAX_BYTES or len(self._records) > _MAX_RECORDS:
            self._bytes -= len(self._records.popleft().hashes)
