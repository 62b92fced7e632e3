import base64
import io
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace

import pytest
from PIL import Image

from app.chat.attachments import images
from app.chat.attachments.images import ImageLoader
from app.config.settings import Limits
from app.core.errors import InvalidRequestError


def encoded(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


RED = encoded(Image.new("RGB", (4, 2), "red"))


async def load(url, hosts=(), **limits):
    loader = ImageLoader(Limits(**limits), hosts)
    await loader.load_all([url])
    return loader.images[url]


@pytest.fixture(scope="module")
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            redirects = {
                "/moved": "/red.png",
                "/loop": "/loop",
                # The same server, under a name that is not allowed.
                "/away": f"http://localhost:{server.server_port}/hidden.png",
            }
            if self.path in redirects:
                self.send_response(302)
                self.send_header("location", redirects[self.path])
            else:
                self.send_response(200 if self.path.endswith(".png") else 404)
            self.end_headers()
            self.wfile.write(RED)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("picture", "kind", "pixel"),
    [
        (Image.new("RGB", (4, 2), "red"), "PNG", b"\xff\0\0"),
        (Image.new("RGB", (4, 2), "red"), "GIF", b"\xff\0\0"),
        (Image.new("L", (4, 2), 128), "JPEG", b"\x80\x80\x80"),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), "PNG", b"\xff\xff\xff"),
        (Image.new("I;16", (4, 2), 0x8000), "PNG", b"\x80\x80\x80"),
    ],
)
async def test_images_become_rgb(picture, kind, pixel):
    image = await load(data_url(encoded(picture, kind)))
    assert (image.width, image.height, image.rgb) == (4, 2, pixel * 8)


async def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = await load(data_url(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=exif)))
    assert (image.width, image.height) == (2, 4)


def turned_with(tag):
    """EXIF that turns a picture, and has another tag as text."""
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4s", tag, 2, 3, b"72")
    return b"II*\0\x08\0\0\0" + tags + bytes(4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [(turned_with(0x011A), (2, 4)), (turned_with(0x0100), (2, 4)), (b"no TIFF at all", (4, 2))],
    ids=["resolution", "width", "nonsense"],
)
async def test_bad_metadata_is_ignored(kind, exif, size):
    image = await load(data_url(encoded(Image.new("RGB", (4, 2)), kind, exif=b"Exif\0\0" + exif)))
    assert (image.width, image.height) == size


async def test_a_very_wide_image_is_scaled_down():
    image = await load(data_url(encoded(Image.new("L", (8192, 2)))))
    assert (image.width, image.height) == (4096, 1)


async def test_the_same_file_is_decoded_once_however_its_base64_is_written():
    untidy = "DATA:;BASE64," + base64.urlsafe_b64encode(RED).decode().rstrip("=") + "\r\n"
    assert await load(data_url(RED)) is await load(untidy)


async def test_the_digest_follows_pixels_and_shape():
    red = await load(data_url(RED))
    as_gif = await load(data_url(encoded(Image.new("RGB", (4, 2), "red"), "GIF")))
    upright = await load(data_url(encoded(Image.new("RGB", (2, 4), "red"))))
    assert red.digest == as_gif.digest != upright.digest


@pytest.mark.parametrize(
    ("url", "limits", "cause"),
    [
        ("data:image/png;base64,@@", {}, "base64"),
        (data_url(b"plain text"), {}, "none of PNG"),
        (data_url(RED[:45]), {}, "damaged"),
        (data_url(encoded(Image.new("RGB", (4, 2)), "TIFF")), {}, "none of PNG"),
        (data_url(RED), {"image_size": 20}, r"limits\.image_size"),
        (data_url(RED), {"image_pixels": 7}, r"4x2.*limits\.image_pixels"),
        ("photo.png", {}, "must be a data URL"),
    ],
)
async def test_bad_images_are_refused(url, limits, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await load(url, **limits)


@pytest.mark.parametrize(
    ("limits", "cause"), [({"images": 4}, r"limits\.images"), ({"image_pixels": 8}, "Together")]
)
async def test_repeats_count_towards_a_requests_limits(limits, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await ImageLoader(Limits(**limits), ()).load_all([data_url(RED)] * 5)


async def test_dead_links_in_the_history_share_the_time_of_one_fetch(site, monkeypatch):
    clock = count(step=15)
    monkeypatch.setattr(images, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    loader = ImageLoader(Limits(), ["127.0.0.1"])
    assert not any([await loader.try_load(f"{site.url}/dead{n}") for n in range(4)])
    assert [path for path in site.paths if "dead" in path] == ["/dead0", "/dead1"]
    assert await loader.try_load(data_url(RED))


async def test_a_file_url_is_not_read(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    with pytest.raises(InvalidRequestError, match="must be a data URL"):
        await load((tmp_path / "red.png").as_uri(), hosts=[""])


async def test_an_allowed_host_is_fetched_through_redirects(site):
    assert (await load(site.url + "/moved", hosts=["127.0.0.1"])).rgb == b"\xff\0\0" * 8


@pytest.mark.parametrize(("path", "hosts"), [("/hidden.png", []), ("/away", ["127.0.0.1"])])
async def test_no_other_host_is_contacted(site, path, hosts):
    with pytest.raises(InvalidRequestError, match=r"server\.image_hosts"):
        await load(site.url + path, hosts)
    assert "/hidden.png" not in site.paths


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [("/gone", {}, "404"), ("/loop", {}, "redirects"), ("/red.png", {"image_size": 20}, "larger")],
)
async def test_a_failed_fetch_says_why(site, path, limits, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await load(site.url + path, ["127.0.0.1"], **limits)
