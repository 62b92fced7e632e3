"""Corral's calls against the same model's with no grammar, and against llama-server's."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby

import httpx2
import pytest
from jsonschema import Draft202012Validator

from app.bench.servers import ServerProcess
from tests.chat.turns.author import common_start
from tests.models.conftest import CONTEXT, FILES, THREADS, serve_trained
from tests.models.prompts import (
    PROMPTS,
    QUESTIONS,
    SCHEMA_ANSWERS,
    SCHEMA_CALLS,
    after,
    required_first,
)

pytestmark = pytest.mark.slow

# Forced tokens change a batch's shape, and with it the rounding. With no grammar, cutting one
# prompt in nine ways moved Granite's gap between two tokens from -0.08 to more than 0.35.
NEAR_TIE = 0.4
# For the same reason, Granite's count of right replies moves by this share between runs.
NOISE = 3 / 64
PATIENCE = 1800
# It keeps SmolLM3's long default for thinking out, which saves minutes on a CPU.
BRIEFLY = (
    "Think briefly. If you know the answer, call no tool and just say it in plain words. "
    "Use a tool only for what you cannot know."
)


@dataclass(frozen=True)
class Answer:
    # None stands for a reply that a client could not use.
    calls: list | None
    text: str = ""
    reasoning: str = field(default="", repr=False)


def body(prompt, thinks=False):
    system = [{"role": "system", "content": BRIEFLY}] if thinks else []
    fields = {
        "messages": [*system, {"role": "user", "content": prompt.text}, *prompt.loop],
        "tools": prompt.tools,
        "chat_template_kwargs": {"enable_thinking": thinks},
        "temperature": 0,
        "max_tokens": 512 if thinks else 96,
    }
    if prompt.schema:
        named = {"name": "answer", "schema": prompt.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return fields


def post(url, **fields):
    return httpx2.post(url, json=fields, timeout=PATIENCE, trust_env=False)


def each_prompt(prompts, ask):
    """Those that share their tools go together, and so share a prefix and a batch."""
    answers = []
    for _, group in groupby(prompts, lambda prompt: prompt.tools):
        with ThreadPoolExecutor(8) as threads:
            answers += threads.map(ask, group)
    return answers


def chat(url, prompt, thinks=False):
    response = post(f"{url}/v1/chat/completions", **body(prompt, thinks))
    if not response.is_success or response.json()["choices"][0]["finish_reason"] == "length":
        return Answer(None)
    message = response.json()["choices"][0]["message"]
    made = [call["function"] for call in message.get("tool_calls") or []]
    try:
        calls = [(call["name"], json.loads(call["arguments"])) for call in made]
    except ValueError:
        return Answer(None)
    return Answer(calls, message["content"] or "", message.get("reasoning_content") or "")


def free_calls(url, prompt, own):
    """The calls in a plain completion of the prompt and of `own`'s reasoning.

    With them comes its closest choice of a token, from where it parts from `own`'s calls.
    """
    thought = own.reasoning and f"<think>\n{own.reasoning}\n</think>"
    rendered = post(f"{url}/apply-template", **body(prompt, bool(thought))).raise_for_status()
    text = rendered.json()["prompt"] + thought
    response = post(f"{url}/v1/completions", prompt=text, logprobs=2, temperature=0, max_tokens=96)
    [choice] = response.raise_for_status().json()["choices"]
    objects = ({"name": name, "arguments": values} for name, values in own.calls or ())
    same = "\n</tool_call>\n<tool_call>\n".join(json.dumps(o, ensure_ascii=False) for o in objects)
    head, brace, rest = choice["text"].partition("{")
    shared = same and head + common_start(brace + rest, same)
    # The token before the first other character may be the one that differs.
    ends = accumulate(map(len, choice["logprobs"]["tokens"]))
    tops = zip(ends, choice["logprobs"]["top_logprobs"], strict=True)
    ranked = [sorted(top.values()) for end, top in tops if end >= len(shared)]
    margin = min((each[-1] - each[-2] for each in ranked if len(each) > 1), default=1)
    written = re.findall(r"<tool_call>(.*?)</tool_call>", choice["text"], re.DOTALL)
    try:
        calls = [(call["name"], given(call["arguments"])) for call in map(json.loads, written)]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None, margin
    return calls if len(calls) == choice["text"].count("<tool_call>") else None, margin


def given(arguments):
    """None of these tools takes a null, so a model writes one only to leave an argument out."""
    return {name: value for name, value in arguments.items() if value is not None}


def is_valid(prompt, calls):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in prompt.tools}
    return calls is not None and all(
        name in schemas
        and Draft202012Validator(schemas[name] | {"additionalProperties": False}).is_valid(values)
        for name, values in calls
    )


def is_right(prompt, answer):
    calls, wanted = answer.calls, prompt.calls
    if calls is None or len(calls) != len(wanted) or not all(call in calls for call in wanted):
        return False
    text = answer.text
    # A call that was left in the text is no answer, even if it holds the right word.
    if '"arguments"' in text:
        return False
    if prompt.schema and not wanted:
        try:
            text = json.dumps(json.loads(text))
        except ValueError:
            return False
    return prompt.answer.lower() in text.lower()


def peer_answers(name, prompts, log, thinks=False):
    command = [os.environ["PEER"], "-m", FILES[name]().model, "-t", str(THREADS)]
    command += ["--ctx-size", str(CONTEXT), "--parallel", "8", "--kv-unified"]

    async def ask():
        peer = ServerProcess(command, log, {})
        try:
            await peer.healthy()
            return each_prompt(prompts, partial(chat, peer.url, thinks=thinks))
        finally:
            peer.close()

    return asyncio.run(ask())


def count_right(title, prompts, answers, capsys):
    """Also prints the counts, and each prompt that not every server got right."""
    right = {who: sum(map(is_right, prompts, each)) for who, each in answers.items()}
    with capsys.disabled():
        print(f"\n{title}. Right, of {len(prompts)} prompts: {right}")
        for n, prompt in enumerate(prompts):
            if not all(is_right(prompt, each[n]) for each in answers.values()):
                print(prompt.text, {who: each[n] for who, each in answers.items()})
    return right


@pytest.mark.parametrize(
    ("name", "order", "count"),
    [
        ("granite", "required first", len(PROMPTS)),
        ("granite", "alphabetical", len(PROMPTS)),
        # Nine times the size, so it gets only the first three sets of tools.
        ("smollm3", "required first", 24),
    ],
)
def test_the_grammar_keeps_valid_calls(name, order, count, tmp_path, capsys):
    prompts = PROMPTS[:count]
    if order == "required first":
        prompts = [replace(prompt, tools=required_first(prompt.tools)) for prompt in prompts]
    with serve_trained(name) as server:
        own = each_prompt(prompts, partial(chat, server.url))
        plain = each_prompt(prompts, lambda p: free_calls(server.url, p, own[prompts.index(p)]))
    free, margins = zip(*plain, strict=True)
    answers = {
        "Corral": own,
        "no grammar": list(map(Answer, free)),
        "llama-server": peer_answers(name, prompts, tmp_path / "log"),
    }
    right = count_right(f"{name}, {order}", prompts, answers, capsys)

    # With no grammar, only a call in its tags is counted.
    valid = [n for n, prompt in enumerate(prompts) if free[n] and is_valid(prompt, free[n])]
    changed = [n for n in valid if own[n].calls != free[n]]
    with capsys.disabled():
        print(f"Of {len(valid)} valid calls with no grammar, Corral changed {len(changed)}.")
    assert [prompts[n].text for n in changed if margins[n] > NEAR_TIE] == []
    assert all(is_valid(p, each.calls) for p, each in zip(prompts, own, strict=True) if each.calls)
    assert right["Corral"] + len(changed) >= right["no grammar"] > count / 3
    assert right["Corral"] + int(NOISE * count) >= right["llama-server"]


@pytest.mark.parametrize(
    ("name", "row", "prompts"),
    [
        ("smollm3", "thinking, calls", [*PROMPTS[:4], *PROMPTS[16:20]]),
        ("smollm3", "thinking, questions", QUESTIONS),
        # One row, since a server that never lets the model call would get every answer right.
        ("granite", "a schema", [*SCHEMA_CALLS, *SCHEMA_ANSWERS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tools_together_with_thinking_or_a_schema(name, row, prompts, tmp_path, capsys):
    thinks = "thinking" in row
    with serve_trained(name) as server:
        own = each_prompt(prompts, partial(chat, server.url, thinks=thinks))
        # After the same reasoning, the grammar has changed no valid call.
        for prompt, answer in zip(prompts, own, strict=True):
            if answer.reasoning and answer.calls:
                free, margin = free_calls(server.url, prompt, answer)
                is_clear = free and is_valid(prompt, free) and margin > NEAR_TIE
                assert answer.calls == free or not is_clear, prompt.text
    answers = {"Corral": own, "llama-server": peer_answers(name, prompts, tmp_path / "log", thinks)}
    right = count_right(f"{name}, {row}", prompts, answers, capsys)
    assert right["Corral"] >= right["llama-server"]
    assert right["Corral"] > len(prompts) / 3


def test_results_that_arrive_out_of_order_answer_their_own_calls():
    prompt = after(PROMPTS[3], ["15 degrees", "70 degrees"], "")
    with serve_trained("granite") as server:
        text = chat(server.url, prompt).text
    assert re.search("Lima.*15.*Quito.*70", text, re.DOTALL), text
