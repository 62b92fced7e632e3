import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from app.bench.bare_loop import BareLoop
from app.bench.client import Reply
from app.bench.comparison import BARE_LOOP, CORRAL, NO_LINGER, PEER, TUNED_PEER, Comparison, Setup
from app.bench.runs import Run, warm_up
from app.bench.texts import Texts
from app.bench.workloads import WORKLOADS


class Recorder:
    model = "chat"
    http = Mock()

    def __init__(self):
        self.sent = []

    async def chat(self, messages, max_tokens, **fields):
        return await self.fill(Reply(messages), max_tokens, **fields)

    ollama_chat = chat

    async def fill(self, reply, max_tokens, **fields):
        self.sent.append(json.dumps([reply.messages, fields]))
        reply.prompt_tokens = 1
        reply.begun.set()
        return reply

    def with_key(self, api_key):
        return self

    async def tokenize(self, messages, **fields):
        return [0]

    async def embed(self, text):
        self.sent.append(text)
        return Reply()


async def sent(workload, server="a", repetition=0, scale=1):
    run, recorder = Run(workload, server, repetition, 7, scale), Recorder()
    await WORKLOADS[workload].run(recorder, run.texts(), scale)
    return recorder.sent


# How much the others send depends on the server.
FIXED = [name for name in WORKLOADS if name not in ("batch", "beside", "beside-flex", "footprint")]


@pytest.mark.parametrize("workload", FIXED)
async def test_prompts_are_equal_for_all_servers_and_fresh_in_each_repetition(workload):
    first = await sent(workload)
    assert await sent(workload, server="b") == first
    assert await sent(workload, repetition=1) != first


@pytest.mark.parametrize(
    ("workload", "requests"),
    [("crowd", 16), ("shared", 16), ("turns", 24), ("many", 32), ("agent", 12), ("swap", 16)],
)
async def test_scale_multiplies_the_requests_and_all_differ(workload, requests):
    assert len(set(await sent(workload))) == requests
    assert len(set(await sent(workload, scale=10))) == 10 * requests


async def test_deep_primes_the_very_prompt_that_it_times():
    recorder = Recorder()
    await warm_up(recorder, "deep", Run("deep", "a", 0, 7, 1).texts())
    (primed,), (timed,) = recorder.sent, await sent("deep")
    assert json.loads(primed)[0] == json.loads(timed)[0]


async def test_each_client_of_swap_keeps_to_its_own_model():
    models = [json.loads(request)[1]["model"] for request in await sent("swap")]
    assert models == 8 * ["chat"] + 8 * ["other"]


async def test_an_agent_gets_a_result_for_each_call_that_it_made():
    class Caller(Recorder):
        async def fill(self, reply, max_tokens, **fields):
            call = {"index": 0, "function": {"name": "book_visit", "arguments": "{}"}}
            chunk = json.dumps({"choices": [{"delta": {"tool_calls": [call]}}]})
            reply.feed(f"data: {chunk}\n".encode())
            return reply

    result = await WORKLOADS["agent"].run(Caller(), Texts("agent"), 1)
    last = result.replies[-1].messages
    assert [m["role"] for m in last] == ["system", *3 * ["user", "assistant", "tool"], "user"]
    assert [m["tool_calls"][0]["id"] for m in last[2::3]] == [m["tool_call_id"] for m in last[3::3]]
    assert result.figures == {"tool_calls": 12}


@pytest.mark.parametrize("tokens", [400, 1000, 2200])
def test_documents_have_their_stated_size(real_server, tokens):
    body = {"model": "chat", "prompt": Texts("size").document(tokens)}
    counted = len(real_server.http.post("/tokenize", json=body).json()["tokens"])
    assert counted == pytest.approx(tokens, rel=0.03)


def test_servers_take_turns_and_the_peer_runs_twice_only_with_other_flags(tmp_path):
    comparison = Comparison(Setup(Path("peer"), {}, 1, usual_scale=True), tmp_path)
    assert [comparison.order("single", n) for n in (0, 1)] == [[CORRAL, PEER], [PEER, CORRAL]]
    assert comparison.order("shared", 2) == [TUNED_PEER, CORRAL, PEER, BARE_LOOP]
    assert comparison.order("agent", 1) == [TUNED_PEER, CORRAL]
    assert comparison.order("swap", 1) == [NO_LINGER, CORRAL]
    assert [comparison.order("replay-hybrid", n) for n in (0, 1)] == [[CORRAL, PEER], []]


@pytest.mark.parametrize("one_at_a_time", [False, True])
async def test_on_a_gpu_a_server_stops_before_the_next_starts(tmp_path, one_at_a_time):
    (peer := tmp_path / "peer").write_text("#!/bin/sh\nexec sleep 600\n")
    peer.chmod(0o755)
    comparison = Comparison(Setup(peer, {"chat": "m"}, 1, True, one_at_a_time), tmp_path)
    try:
        first, second = (comparison._peer(Run("crowd", s, 0, 7, 1)) for s in (PEER, TUNED_PEER))
        assert second.process.is_running()
        assert first.process.is_running() != one_at_a_time
    finally:
        await comparison.aclose()


@pytest.mark.parametrize(("together", "stride"), [(True, 1), (False, 12), (False, 128)])
async def test_the_bare_loop_makes_batches_that_llama_cpp_accepts(tiny_model, together, stride):
    prompts = [[65] * 600 + [66], [65] * 600 + [67, 68], [65] * 600]
    job = BareLoop(
        model=str(tiny_model),
        threads=1,
        prompts=prompts,
        reply_tokens=[140, 1, 7],
        together=together,
        stride=stride,
        forced=stride == 12,
    )
    # A child that fails raises, with its log.
    assert await job.seconds() > 0
