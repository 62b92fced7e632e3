"""A trained reasoner with thinking on, off and under a budget, in each dialect."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slow

QUESTION = "What is 2+3? Answer with the number alone."
MESSAGES = [{"role": "user", "content": QUESTION}]
# A system prompt of its own keeps the template's long default out, which saves minutes on a CPU.
SYSTEM = "Be brief."
BUDGET, LIMIT = 10, 400


def chat(server, mode, stream):
    extra = {"on": {}, "off": {"reasoning_effort": "none"}, "budget": {"thinking_budget": BUDGET}}
    reply = server.openai.chat.completions.create(
        model="smollm3",
        messages=[{"role": "system", "content": SYSTEM}, *MESSAGES],
        temperature=0,
        max_tokens=LIMIT,
        stream=stream,
        extra_body=extra[mode],
    )
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    reasoning = "".join(getattr(part, "reasoning_content", None) or "" for part in parts)
    return reasoning, "".join(part.content or "" for part in parts)


def responses(server, mode, stream):
    extra = {
        "on": {},
        "off": {"reasoning": {"effort": "none"}},
        "budget": {"thinking_budget": BUDGET},
    }
    reply = server.openai.responses.create(
        model="smollm3",
        instructions=SYSTEM,
        input=QUESTION,
        temperature=0,
        max_output_tokens=LIMIT,
        stream=stream,
        extra_body=extra[mode],
    )
    if stream:
        deltas = [event for event in reply if event.type.endswith(".delta")]
        reasoning = "".join(event.delta for event in deltas if "reasoning" in event.type)
        return reasoning, "".join(event.delta for event in deltas if "output_text" in event.type)
    thoughts = [part for item in reply.output if item.type == "reasoning" for part in item.content]
    return "".join(part.text for part in thoughts), reply.output_text


def anthropic(server, mode, stream):
    thinking = {
        "on": {"type": "adaptive"},
        "off": {"type": "disabled"},
        "budget": {"type": "enabled", "budget_tokens": BUDGET},
    }
    reply = server.anthropic.messages.create(
        model="smollm3",
        system=SYSTEM,
        messages=MESSAGES,
        max_tokens=LIMIT,
        stream=stream,
        extra_body={"thinking": thinking[mode], "temperature": 0},
    )
    parts = [e.delta for e in reply if e.type == "content_block_delta"] if stream else reply.content
    reasoning = "".join(getattr(part, "thinking", "") for part in parts)
    return reasoning, "".join(getattr(part, "text", "") for part in parts)


@pytest.mark.parametrize("mode", ["off", "budget", "on"])
def test_reasoning_and_the_answer_stay_apart(reasoner, mode):
    ways = [(ask, stream) for ask in (chat, responses, anthropic) for stream in (False, True)]
    # Together, since six replies in one batch take little longer than one.
    with ThreadPoolExecutor(len(ways)) as threads:
        replies = list(threads.map(lambda way: way[0](reasoner, mode, way[1]), ways))
    for way, (reasoning, content) in zip(ways, replies, strict=True):
        assert "5" in content and "think>" not in reasoning + content, (way, content)
        assert QUESTION not in content
        tokens = len(reasoner.http.post("/tokenize", json={"content": reasoning}).json()["tokens"])
        wanted = {"off": range(1), "budget": range(1, BUDGET + 2), "on": range(BUDGET + 2, LIMIT)}
        assert tokens in wanted[mode], (way, reasoning)
