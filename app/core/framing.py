"""The wire format between the front and a worker: length-prefixed MessagePack."""

from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

_HEADER_BYTES = 4
_encoder = msgpack.Encoder()

T = TypeVar("T")


def encode(message: Struct) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(_HEADER_BYTES, "big") + body


class FrameDecoder(Generic[T]):
    """Turns a byte stream, cut anywhere, back into messages of one union type."""

    def __init__(self, union: Any) -> None:
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(union)
        self._buffer = bytearray()

    @property
    def is_midway(self) -> bool:
        """Whether only part of a message has arrived."""
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[T]:
        buffer = self._buffer
        buffer += data
        messages = []
        start = 0
        while len(buffer) - start >= _HEADER_BYTES:
            body = start + _HEADER_BYTES
            end = body + int.from_bytes(buffer[start:body], "big")
            if end > len(buffer):
                break
            messages.append(self._decoder.decode(buffer[body:end]))
            start = end
        del buffer[:start]
        return messages
