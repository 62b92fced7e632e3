"""Fetches and decodes images, within the limits on their size, number and hosts."""

import asyncio
import hashlib
import io
import struct
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from contextlib import suppress

from app.chat.attachments.files import is_data_url, read_data_url
from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.fairness import FairExecutor
from app.core.prompt import MAX_IMAGE_SIDE, Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_REQUEST_PIXELS_IN_IMAGES = 4
_CACHE_BYTES = 64 * 2**20
_FETCH_SECONDS = 20
_MAX_REDIRECTS = 3
_BAD_METADATA = (OSError, ValueError, SyntaxError, TypeError, AttributeError, struct.error)


class _Cache:
    """Decoded images, kept because each turn sends them again. Only the event loop uses it."""

    def __init__(self) -> None:
        self._images: OrderedDict[tuple[bytes, int], Image] = OrderedDict()
        self._bytes = 0

    async def decode(self, data: bytes, max_pixels: int) -> Image:
        key = (hashlib.sha256(data).digest(), max_pixels)
        image = self._images.get(key) or await _threads.run(lambda: _decode(data, max_pixels))
        if key not in self._images:
            self._images[key] = image
            self._bytes += len(image.rgb)
        self._images.move_to_end(key)
        while self._bytes > _CACHE_BYTES:
            self._bytes -= len(self._images.popitem(last=False)[1].rgb)
        return image


_cache = _Cache()
# A large image takes hundreds of megabytes while it is decoded.
_threads = FairExecutor("images", shared=2, most=6)


class ImageLoader:
    """Loads one request's images. Repeats and failures count towards its limits too."""

    def __init__(self, limits: Limits, allowed_hosts: Collection[str]) -> None:
        self.images: dict[str, Image] = {}
        self._limits = limits
        self._allowed_hosts = allowed_hosts
        self._images_left = limits.images
        self._pixels_left = limits.image_pixels * _MAX_REQUEST_PIXELS_IN_IMAGES
        self._seconds_left: float = _FETCH_SECONDS

    async def load_all(self, urls: Sequence[str]) -> None:
        """Loads new images. Any failure refuses the request."""
        if len(urls) > self._images_left:
            raise _refusal(
                f"The request has {len(urls)} images, and the limit is {self._limits.images} "
                "(limits.images)."
            )
        for url in urls:
            await self._load(url)

    async def try_load(self, url: str) -> bool:
        """Loads an image from the history, and returns False instead of refusing the request."""
        if self._images_left <= 0 or self._pixels_left <= 0:
            return False
        # Dead links are resent with every turn, so all failures share the time of one fetch.
        if self._seconds_left <= 0 and not is_data_url(url):
            return False
        started = time.monotonic()
        try:
            await self._load(url)
        except InvalidRequestError:
            self._seconds_left -= time.monotonic() - started
            return False
        return True

    async def _load(self, url: str) -> None:
        limits = self._limits
        self._images_left -= 1
        if url not in self.images:
            if is_data_url(url):
                data = await _threads.run(lambda: _read_data_url(url, limits))
            else:
                data = await _fetch(url, limits, self._allowed_hosts)
            self.images[url] = await _cache.decode(data, limits.image_pixels)
        self._pixels_left -= self.images[url].width * self.images[url].height
        if self._pixels_left < 0:
            raise _refusal(
                f"Together, the images have over {_MAX_REQUEST_PIXELS_IN_IMAGES} times the pixels "
                "of limits.image_pixels. Send fewer or smaller ones."
            )


def _read_data_url(url: str, limits: Limits) -> bytes:
    try:
        data = read_data_url(url)
    except ValueError:
        raise _refusal("An image's data URL does not hold valid base64.") from None
    _check_size(len(data), limits)
    return data


async def _fetch(url: str, limits: Limits, allowed_hosts: Collection[str]) -> bytes:
    import httpx2

    # A compressed body could unpack to any size before it is measured.
    headers = {"accept-encoding": "identity"}
    try:
        target = httpx2.URL(url)
        _check_host(target.scheme, target.host, allowed_hosts)
        client = await asyncio.to_thread(httpx2.AsyncClient, headers=headers, timeout=None)
        async with asyncio.timeout(_FETCH_SECONDS), client:
            for _ in range(_MAX_REDIRECTS + 1):
                async with client.stream("GET", target) as response:
                    if response.next_request is None:
                        response.raise_for_status()
                        data = bytearray()
                        async for chunk in response.aiter_raw():
                            data += chunk
                            _check_size(len(data), limits)
                        return bytes(data)
                    target = response.next_request.url
                _check_host(target.scheme, target.host, allowed_hosts)
        reason = "too many redirects"
    except httpx2.HTTPStatusError as error:
        reason = f"status {error.response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError, OverflowError) as error:
        reason = type(error).__name__
    raise _refusal(f"An image could not be fetched ({reason}). Check its URL, or send a data URL.")


def _check_host(scheme: str, host: str, allowed_hosts: Collection[str]) -> None:
    if scheme not in ("http", "https"):
        raise _refusal("An image must be a data URL, such as data:image/png;base64,...")
    if not any(_matches(host, allowed.lower()) for allowed in allowed_hosts):
        raise _refusal(
            f"Images are not fetched from {host}. Send a data URL, or add the host to "
            "server.image_hosts."
        )


def _matches(host: str, allowed: str) -> bool:
    return host.endswith(allowed[1:]) if allowed.startswith("*.") else host == allowed


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.image_size:
        raise _refusal(f"An image is larger than {limits.image_size:d} bytes (limits.image_size).")


def _decode(data: bytes, max_pixels: int) -> Image:
    from PIL import Image as Pillow
    from PIL import ImageOps

    # Ours is the one limit, and it is checked before any pixel is decoded.
    Pillow.MAX_IMAGE_PIXELS = None
    try:
        picture: Pillow.Image = Pillow.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > max_pixels:
            raise _refusal(
                f"An image is {picture.width}x{picture.height}, and the limit is {max_pixels} "
                "pixels (limits.image_pixels)."
            )
        picture.load()
        # Pillow turns the pixels first, and then fails to write back a tag of the wrong type.
        with suppress(*_BAD_METADATA):
            ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):
            # Converting 16-bit grey directly would clip it to white.
            picture = picture.point(lambda level: level / 256)
        if picture.has_transparency_data:
            white = Pillow.new("RGBA", picture.size, "white")
            picture = Pillow.alpha_composite(white, picture.convert("RGBA"))
        picture = picture.convert("RGB")
        picture.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    except (*_BAD_METADATA, EOFError, IndexError):
        raise _refusal(f"An image is damaged, or is none of {', '.join(_FORMATS)}.") from None
    rgb = picture.tobytes()
    digest = hashlib.sha256(f"{picture.size}".encode() + rgb).hexdigest()
    return Image(picture.width, picture.height, rgb, digest)


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="messages")
