"""On real workers, a reply that is paused for another model equals the same reply left alone."""

import json
import shutil
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.chat.support import OPEN_THINKER
from tests.e2e.server import serve
from tests.fakes.agent import png_base64
from tests.fakes.tiny_models import TOKEN_IDS, write_projector, write_tiny_model

TOKENS = 300
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASKED = [{"role": "user", "content": "Write a long tale."}]
GREEDY = {"temperature": 0, "max_tokens": TOKENS}
# Few candidates make few places where rounding could tip a draw.
SEEDED = {"temperature": 1, "seed": 5, "top_k": 3, "max_tokens": TOKENS, "ignore_eos": True}
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png_base64()}"}}
NOTE = {"type": "string", "pattern": "^[a-z]{200}$"}
TOOL = {"name": "note", "parameters": {"properties": {"text": NOTE}, "required": ["text"]}}
CALLING = {
    "tools": [{"type": "function", "function": TOOL}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "thinking_budget": 50,
    "logit_bias": {TOKEN_IDS["</think>"]: -50},
}
# A pause nearly always finds text that is held back, because it may begin the stop string.
ALMOST_STOPPING = {"regex": "(ab?){250}abc.*", "stop": "abc", "max_tokens": 900}
OLLAMA_OPTIONS = {"temperature": 0, "num_predict": TOKENS}
REQUESTS = {
    "choices": (CHAT, SEEDED | {"messages": ASKED, "n": 3, "top_p": 0.9}),
    "image": (CHAT, GREEDY | {"messages": [{"role": "user", "content": [IMAGE]}]}),
    "call": (CHAT, GREEDY | CALLING | {"messages": ASKED, "max_tokens": 2 * TOKENS}),
    "stop": (COMPLETIONS, GREEDY | ALMOST_STOPPING | {"prompt": "a"}),
    "shift": (COMPLETIONS, SEEDED | {"prompt": "far " * 500, "context_shift": True}),
    "echo": (COMPLETIONS, GREEDY | {"prompt": ["one", "two"], "echo": True, "logprobs": 0}),
    "dry": (COMPLETIONS, SEEDED | {"prompt": "a", "dry_multiplier": 2, "dry_allowed_length": 1}),
    "xtc": (COMPLETIONS, SEEDED | {"prompt": "a", "xtc_probability": 0.5, "mirostat": 2}),
    "anthropic": ("/v1/messages", GREEDY | {"messages": ASKED}),
    "responses": ("/v1/responses", {"input": "Go.", "temperature": 0, "max_output_tokens": TOKENS}),
    "ollama": ("/api/chat", {"messages": ASKED, "options": OLLAMA_OPTIONS}),
}
WORDS = {"content", "reasoning_content", "thinking", "text", "arguments", "delta"}
FACTS = {
    "finish_reason", "stop_reason", "done_reason", "name", "tokens", "prompt_tokens", "eval_count",
    "completion_tokens", "reasoning_tokens", "output_tokens", "prompt_eval_count",
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pausing")
    model = {
        "source": write_tiny_model(folder / "a.gguf"),
        "projector": write_projector(folder / "projector.gguf"),
        "chat_template": OPEN_THINKER,
        "context": 2048,
        "cache_tokens": 16384,
        # With these, a batch's shape moves a logit by a millionth, and not by a thousandth.
        "cache_type_k": "f32",
        "cache_type_v": "f32",
        "flash_attention": False,
    }
    models = {"a": model, "b": {"source": write_tiny_model(folder / "b.gguf"), "context": 256}}
    command = (sys.executable, "-m", "tests.fakes.impatient_server")
    with serve(models, command=command, pool={"max_models": 1, "swap_linger": 0}) as server:
        server.weights = model["source"]
        yield server


@contextmanager
def endless(server, model):
    body = {"model": model, "prompt": "a", "max_tokens": 10**9, "stream": True, "ignore_eos": True}
    with server.http.stream("POST", COMPLETIONS, json=body | {"context_shift": True}) as reply:
        yield reply.raise_for_status().iter_lines()


def request_id(name, stream):
    return f"{name}-{stream}"


def meaning(server, name, stream):
    """The words and the facts of a reply, however they were divided among its events."""
    path, body = REQUESTS[name]
    headers = {"x-request-id": request_id(name, stream)}
    reply = server.http.post(path, json=body | {"model": "a", "stream": stream}, headers=headers)
    assert reply.is_success, reply.text
    found = {}

    def walk(value, place):
        if isinstance(value, list):
            for item in value:
                walk(item, place)
        elif isinstance(value, dict):
            assert not value.get("error"), value
            for key, item in value.items():
                here = (*place, value.get("index"), key)
                if (key in WORDS and isinstance(item, str)) or (key in FACTS and item):
                    joined = "".join(item) if isinstance(item, list) else str(item)
                    found[here] = found.get(here, "") + joined
                else:
                    walk(item, here)

    for line in reply.content.split(b"\n"):
        if (data := line.removeprefix(b"data: ")).startswith(b"{"):
            walk(json.loads(data), ())
    return {place: text for place, text in found.items() if text}


def test_every_kind_of_reply_goes_on_where_it_was_paused(server):
    cases = [(name, stream) for name in REQUESTS for stream in (False, True)]
    alone = {case: meaning(server, *case) for case in cases}
    assert all(max(map(len, each.values())) > 100 for each in alone.values())

    paused, is_over = set(), threading.Event()

    def ask_until_paused(case):
        """A reply may fit into one turn, since a turn that begins slowly lasts longer."""
        while not is_over.is_set() and request_id(*case) not in paused:
            assert meaning(server, *case) == alone[case], case

    def all_have_been_paused_midway():
        for reply in filter(Future.done, replies):
            reply.result()
        for each in server.http.get("/admin/requests").json()["data"]:
            if each["model"] == "a" and each["phase"] == "load" and each["generated_tokens"]:
                paused.add(each["id"])
        return len(paused) == len(cases)

    with ThreadPoolExecutor(len(cases)) as threads, endless(server, "b"):
        replies = [threads.submit(ask_until_paused, case) for case in cases]
        try:
            server.wait_until(all_have_been_paused_midway)
        finally:
            is_over.set()
    for reply in replies:
        reply.result()


def test_a_paused_stream_ends_with_the_cause_if_its_file_is_replaced(server):
    with endless(server, "a") as lines:
        next(lines)
        with endless(server, "b"):
            Path(shutil.copy(server.weights, f"{server.weights}.new")).replace(server.weights)
            # If "a" has had its next turn already, only this request will pause it again.
            error = json.loads(next(line for line in lines if '"error"' in line)[6:])["error"]
    assert "a file of the model 'a' was replaced" in error["message"]
