"""A trained reasoner's answer is prefilled again, without its reasoning, while the user reads."""

import pytest

from tests.models.conftest import serve_trained

pytestmark = pytest.mark.slow

PREFILLED, USED = "corral_ahead_prefilled_tokens_total", "corral_ahead_used_tokens_total"
TOOL = {"type": "function", "function": {"name": "ring_bell", "description": "Rings a bell."}}
# A system prompt of its own keeps the template's long default out, which saves minutes on a CPU.
OPENING = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Count from 1 to 12, with commas. Use no tool."},
]
NEXT = "Which came last?"


@pytest.fixture(scope="module")
def reasoner():
    with serve_trained("smollm3", work_ahead=True) as server:
        yield server


def ask(server, messages, **fields):
    body = {"model": "smollm3", "messages": messages, "tools": [TOOL], "temperature": 0}
    body |= {"thinking_budget": 8, "verbose": True, **fields}
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["message"], reply["usage"], reply["__verbose"]["prompt"]


def count(server, text):
    return len(server.http.post("/tokenize", json={"content": text}).json()["tokens"])


def test_a_follow_up_prefills_only_its_message_and_gets_the_same_reply(reasoner):
    first, _, prompt = ask(reasoner, OPENING, max_tokens=48)
    assert "ring_bell" in prompt
    assert first.get("reasoning_content") and not first.get("tool_calls"), first
    answer = first["content"].lstrip("\n")
    answer_tokens = count(reasoner, answer)
    reasoner.wait_until(lambda: reasoner.metric(PREFILLED) >= answer_tokens, "the work ahead")

    messages = [*OPENING, first, {"role": "user", "content": NEXT}]
    warm, usage, next_prompt = ask(reasoner, messages, max_tokens=16)
    # The template reads no earlier reasoning, so the answer moves up to where that was.
    assert next_prompt.startswith(f"{prompt}{answer}<|im_end|>\n<|im_start|>user\n{NEXT}")
    new_tokens = count(reasoner, next_prompt.removeprefix(prompt + answer))
    prefilled = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    assert prefilled <= new_tokens < answer_tokens
    assert reasoner.metric(USED) >= answer_tokens

    cold, usage, _ = ask(reasoner, messages, max_tokens=16, cache_salt="cold")
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    # With no reasoning in its history, the model may answer at once.
    assert (warm.get("reasoning_content") or warm["content"]) and warm == cold
