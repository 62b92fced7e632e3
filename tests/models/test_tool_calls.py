"""Corral's calls against the same model's with no grammar, and against llama-server's."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby

import httpx2
import pytest
from jsonschema import Draft202012Validator

from app.bench.servers import ServerProcess
from tests.models.conftest import CONTEXT, FILES, THREADS, serve_trained
from tests.models.prompts import PROMPTS, required_first

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 96}
# Forced tokens change a batch's shape, and with it the last digits of each log-probability.
NEAR_TIE = 0.15
PATIENCE = 1800


def body(prompt):
    return {
        "messages": [{"role": "user", "content": prompt.text}],
        "tools": prompt.tools,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def post(url, **fields):
    return httpx2.post(url, json=fields, timeout=PATIENCE, trust_env=False)


def each_prompt(prompts, ask):
    """Those that share their tools go together, and so share a prefix and a batch."""
    answers = []
    for _, group in groupby(prompts, lambda prompt: prompt.tools):
        with ThreadPoolExecutor(8) as threads:
            answers += threads.map(ask, group)
    return answers


def chat_calls(url, prompt):
    """None stands for a reply that a client could not use."""
    response = post(f"{url}/v1/chat/completions", **body(prompt), **GREEDY)
    if not response.is_success:
        return None
    calls = response.json()["choices"][0]["message"].get("tool_calls") or []
    try:
        return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
    except ValueError:
        return None


def free_calls(url, prompt):
    """The calls in a plain completion of the same prompt, and its closest choice of a token."""
    text = post(f"{url}/apply-template", **body(prompt)).raise_for_status().json()["prompt"]
    response = post(f"{url}/v1/completions", prompt=text, logprobs=2, **GREEDY)
    [choice] = response.raise_for_status().json()["choices"]
    ranked = [sorted(top.values()) for top in choice["logprobs"]["top_logprobs"]]
    margin = min((each[-1] - each[-2] for each in ranked if len(each) > 1), default=1)
    written = re.findall(r"<tool_call>(.*?)</tool_call>", choice["text"], re.DOTALL)
    try:
        calls = [(call["name"], call["arguments"]) for call in map(json.loads, written)]
    except (ValueError, KeyError, TypeError):
        return None, margin
    return calls if len(calls) == choice["text"].count("<tool_call>") else None, margin


def is_valid(prompt, calls):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in prompt.tools}
    return calls is not None and all(
        name in schemas
        and Draft202012Validator(schemas[name] | {"additionalProperties": False}).is_valid(values)
        for name, values in calls
    )


def is_right(prompt, calls):
    wanted = prompt.calls
    return calls is not None and len(calls) == len(wanted) and all(c in calls for c in wanted)


def peer_calls(name, prompts, log):
    command = [os.environ["PEER"], "-m", FILES[name]().model, "-t", str(THREADS)]
    command += ["--ctx-size", str(CONTEXT), "--parallel", "8", "--kv-unified"]

    async def ask():
        peer = ServerProcess(command, log, {})
        try:
            await peer.healthy()
            return each_prompt(prompts, lambda prompt: chat_calls(peer.url, prompt))
        finally:
            peer.close()

    return asyncio.run(ask())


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
        own = each_prompt(prompts, partial(chat_calls, server.url))
        free, margins = zip(*each_prompt(prompts, partial(free_calls, server.url)), strict=True)
    peer = peer_calls(name, prompts, tmp_path / "log")
    answers = {"Corral": own, "no grammar": free, "llama-server": peer}

    right = {who: sum(map(is_right, prompts, calls)) for who, calls in answers.items()}
    valid = [n for n, prompt in enumerate(prompts) if is_valid(prompt, free[n])]
    changed = [n for n in valid if own[n] != free[n]]
    with capsys.disabled():
        print(f"\n{name}, {order}. Right, of {count} prompts: {right}")
        print(f"Of {len(valid)} valid replies with no grammar, Corral changed {len(changed)}.")
        for n, prompt in enumerate(prompts):
            if n in changed or len({is_right(prompt, calls[n]) for calls in answers.values()}) > 1:
                print(prompt.text, {who: calls[n] for who, calls in answers.items()}, margins[n])
    assert [prompts[n].text for n in changed if margins[n] > NEAR_TIE] == []
    assert all(is_valid(p, calls) for p, calls in zip(prompts, own, strict=True) if calls)
    assert right["Corral"] >= right["no grammar"] > count / 3
    # llama-server makes a model write its required properties first. That steers Granite away from
    # inventing optional ones that are listed earlier, but only by barring valid calls.
    if order == "required first":
        assert right["Corral"] >= right["llama-server"]
