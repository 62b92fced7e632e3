import json

import pytest

from app.core.sampling import Stopping
from app.engine.output.line_limits import LineLimits
from tests.api.wire import post
from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model

# What llama.vim sends with each keystroke.
TYPING = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "prompt": "    ret",
    "input_suffix": "\nf()\n",
    "input_extra": [{"filename": "a.py", "text": "x = 1\n", "time": [1, 2]}],
    "n_predict": 4,
    "stop": [],
    "n_cmpl": 1,
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("coder") / "coder.gguf", infill=True)
    with serve({"coder": {"source": model, "context": 1024}}) as server:
        yield server


def infill(server, **changes):
    return post(server, "/infill", **TYPING | changes)


@pytest.mark.parametrize("lines", [1, 200])
def test_one_more_character_prefills_only_itself_and_the_suffix(coder, lines):
    """With 200 lines, neither the prefix nor the extra pieces fit."""
    code = "".join(f"v{lines}_{line} = {line}\n" for line in range(lines))
    around = {"input_prefix": code, "input_extra": [{"text": f"n{n} = 0\n"} for n in range(lines)]}
    before = infill(coder, **around, prompt="#1")
    after = infill(coder, **around, prompt="#12")
    assert after["tokens_evaluated"] == before["tokens_evaluated"] + 1 < 1024
    assert after["timings"]["prompt_n"] <= 1 + 2 + len(TYPING["input_suffix"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "cut"),
    [
        ({}, None),
        ({"input_prefix": "x" * 600}, "input_prefix"),
        ({"input_suffix": "x" * 600}, "input_suffix"),
        ({"input_extra": [{"text": "x" * 600}, {"text": "y"}]}, "input_extra"),
    ],
)
def test_a_cut_is_in_the_reply_a_header_and_the_log(coder, changes, cut, stream):
    reply = coder.http.post("/infill", json=TYPING | changes | {"stream": stream})
    last = json.loads(reply.text.strip().rpartition("\ndata: ")[2].removeprefix("data: "))
    assert (last["truncated"], reply.headers.get("x-truncated")) == (bool(cut), cut)
    line = coder.wait_for_log(f"id={reply.headers['x-request-id']}.*\n")[0]
    assert f"truncated={cut}" in line if cut else "truncated" not in line


@pytest.mark.parametrize(("tokens", "cut"), [(4, None), (5, "context")])
def test_a_context_shift_is_named(coder, tokens, cut):
    body = {"prompt": [97] * 1020, "max_tokens": tokens, "ignore_eos": True, "context_shift": True}
    assert coder.http.post("/v1/completions", json=body).headers.get("x-truncated") == cut


def test_extra_context_can_be_cached_ahead(coder):
    extra = [{"filename": "b.py", "text": "0123456789" * 20}]
    empty = {"input_prefix": "", "prompt": "", "input_suffix": "", "samplers": [], "n_predict": 0}
    assert infill(coder, **empty, input_extra=extra, response_fields=[""]) == {}
    reply = infill(coder, input_extra=extra, response_fields=["content", "timings/cache_n"])
    assert list(reply) == ["content", "timings/cache_n"]
    assert reply["timings/cache_n"] >= 200


def test_line_limits_end_a_reply(coder):
    def written(**limits):
        reply = infill(coder, regex="a\n  b\n cdef", n_predict=-1, **limits)
        return reply["content"], reply["stop_type"]

    assert written() == ("a\n  b\n cdef", "eos")
    assert written(n_indent=2) == ("a\n  b\n ", "limit")
    assert written(t_max_predict_ms=1e-9) == ("a\n", "limit")


def test_a_limit_inside_a_token_cuts_it():
    limits = LineLimits(Stopping(min_indent=2, line_seconds=1))
    assert (limits.keep(b"a\n ", 0), limits.keep(b" b\n\t\tc", 1)) == (b"a\n ", b" b\n\t\tc")
    assert limits.stop is None
    assert (limits.keep(b"d\n  e", 2), limits.stop) == (b"d\n", "time_limit")


def test_several_completions_are_a_list_and_a_stream_ends_with_its_totals(coder):
    assert [each["index"] for each in infill(coder, n_cmpl=2)] == [0, 1]
    text = coder.http.post("/infill", json=TYPING | {"stream": True, "regex": "abc"}).text
    *chunks, last = (json.loads(line[6:]) for line in text.splitlines() if line)
    assert ("".join(chunk["content"] for chunk in chunks), last["stop"]) == ("abc", True)


def test_a_model_without_infill_tokens_is_refused(tiny_server):
    response = tiny_server.http.post("/infill", json=TYPING)
    assert (response.status_code, "fill-in-the-middle" in response.text) == (400, True)
