import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.bench.client import Client
from app.bench.http import Http
from app.bench.replay import new_tokens, session
from app.bench.small_models import write_replay_model
from app.bench.texts import Texts
from tests.e2e.server import serve

MEMORIES = ("attention", "window", "hybrid")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    files = {memory: write_replay_model(folder / f"{memory}.gguf", memory) for memory in MEMORIES}
    with serve({name: {"source": path} for name, path in files.items()}) as server:
        yield server


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=8))
def test_new_tokens_are_those_beyond_any_earlier_prompt(prompts):
    seen, new = set(), 0
    for prompt in prompts:
        prefixes = {tuple(prompt[: end + 1]) for end in range(len(prompt))}
        new += len(prefixes - seen)
        seen |= prefixes
    assert new_tokens(prompts) == new


def test_a_prompt_only_grows_until_a_user_s_message_drops_the_reasoning(server):
    turns = list(session(Texts("replay")))[::2]
    bodies = [{"model": "attention", "messages": messages, **fields} for messages, fields in turns]
    prompts = [server.http.post("/apply-template", json=body).json()["prompt"] for body in bodies]
    assert [prompt.count("</think>") for prompt in prompts] == 4 * [0, 1, 2, 3, 4]
    changed = [turn for turn in range(1, 20) if not prompts[turn].startswith(prompts[turn - 1])]
    assert changed == [5, 10, 15]


@pytest.mark.parametrize("memory", MEMORIES)
async def test_each_model_runs_and_its_prompt_is_counted_as_it_is_tokenised(server, memory):
    client = Client(Http(server.url), memory, "")
    _, (messages, _), *_ = session(Texts("replay"))
    first = await client.chat(messages, 4)
    grown = [*messages, {"role": "assistant", "content": "x", "reasoning_content": "y"}]
    grown.append({"role": "tool", "tool_call_id": "a", "content": "z"})
    second = await client.chat(grown, 4)
    assert (first.error, first.generated_tokens, first.cached_tokens) == (None, 4, 0)
    assert len(await client.tokenize(messages)) == first.prompt_tokens
    assert 0 < second.cached_tokens <= first.prompt_tokens
