import asyncio
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.middleware import json_body
from app.config.settings import Limits
from app.core.errors import InvalidRequestError

ROUTE = "/v1/completions"
TEXT = '{\r\n  "model": "café",\r\n  "prompt": "a"\r\n}\r\n'


async def message(client, body, **headers):
    reply = await client.post(ROUTE, content=body, headers=headers)
    return reply.status_code, reply.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
async def test_a_body_with_a_byte_order_mark_reads_the_same(connect, encoding):
    client = connect()
    clean = await message(client, TEXT.encode())
    assert "café" in clean[1]
    assert await message(client, f"\ufeff{TEXT}".encode(encoding)) == clean


async def test_a_legacy_encoding_is_read_only_when_declared(connect):
    client, body = connect(), TEXT.encode("cp1252")
    declared = {"content-type": "application/json; charset=ISO-8859-1"}
    assert "café" in (await message(client, body, **declared))[1]
    assert "not UTF-8" in (await message(client, body))[1]


@pytest.mark.parametrize("charset", ["UTF-8", "us-ascii", "utf8mb4"])
async def test_a_charset_that_names_no_other_encoding_leaves_utf8(connect, charset):
    declared = {"content-type": f"application/json; charset={charset}"}
    assert "café" in (await message(connect(), TEXT.encode(), **declared))[1]


async def test_a_compressed_body_is_refused_by_name(connect):
    status, text = await message(connect(), b"\x1f\x8b", **{"content-encoding": "gzip"})
    assert (status, "Content-Encoding" in text) == (400, True)


@pytest.mark.parametrize(("declared", "chunks_read"), [({}, 3), ({"content-length": "9000"}, 0)])
async def test_a_large_body_is_refused_without_reading_the_rest(connect, declared, chunks_read):
    sent = []

    async def chunks():
        for _ in range(9):
            sent.append(1000)
            yield b" " * 1000

    status, text = await message(connect({"body_size": "2kB"}), chunks(), **declared)
    assert (status, "limits.body_size" in text, len(sent)) == (413, True, chunks_read)


@pytest.mark.parametrize(
    ("body", "status", "limit"),
    [
        (b"[" * 10**6, 400, "json_depth"),
        (b" " * 10**6 + b"[" * 200, 400, "json_depth"),
        (b"[" + b"[]," * 10**6, 413, "json_values"),
    ],
    ids=["deep", "deep after blanks", "wide"],
)
async def test_a_costly_shape_is_refused_before_parsing(connect, body, status, limit):
    found, text = await message(connect(), body)
    assert (found, f"limits.{limit}" in text) == (status, True)


async def test_a_body_that_stops_arriving_is_refused(connect):
    async def chunks():
        yield b"{"
        await asyncio.Event().wait()

    status, text = await message(connect({"upload_timeout": "10ms"}), chunks())
    assert (status, "limits.upload_timeout" in text) == (408, True)


async def test_one_keys_bodies_are_bounded_together(connect):
    client = connect({"body_size_per_key": 1000}, api_keys=["ann", "bob"])
    ann, bob = {"x-api-key": "ann"}, {"x-api-key": "bob"}
    held, release = asyncio.Event(), asyncio.Event()
    body = TEXT.encode().ljust(600)

    async def slowly():
        yield body
        held.set()
        await release.wait()

    first = asyncio.create_task(message(client, slowly(), **ann))
    await held.wait()
    status, text = await message(client, body, **ann)
    assert (status, "limits.body_size_per_key" in text) == (429, True)
    # An unknown model is the first thing that the route refuses.
    assert (await message(client, body, **bob))[0] == 404
    release.set()
    assert (await first)[0] == 404
    assert (await message(client, body.ljust(2000), **ann))[0] == 404


async def test_a_character_may_lie_across_two_slices(connect):
    with mock.patch.object(json_body, "_SCAN_BYTES", 1):
        assert "café" in (await message(connect(), TEXT.encode()))[1]
        assert "not UTF-8" in (await message(connect(), b'"\xc3'))[1]


def depth_of(value):
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(items, list) else 0


awkward = st.text('[]{}",\\é\n', max_size=6)
documents = st.recursive(
    awkward | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=3),
)


@settings(derandomize=True, deadline=None)
@given(documents, st.integers(1, 9))
def test_depth_is_exact_whatever_the_strings_hold_and_wherever_the_scan_is_cut(document, step):
    body = json.dumps([[document]], ensure_ascii=False).encode()
    depth = depth_of(document) + 2
    with mock.patch.object(json_body, "_SCAN_BYTES", step):
        json_body.check_shape(body, Limits(json_depth=depth))
        with pytest.raises(InvalidRequestError, match="json_depth"):
            json_body.check_shape(body, Limits(json_depth=depth - 1))
