import pytest

from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, jobs_of, write_script


def call(sku):
    head = '\n{"name": "stock", "arguments": '
    return ["<tool_call>", head, '{"sku": ', f'"{sku}"', "}", "}\n", "</tool_call>"]


LINE_BREAKS = "é\u2028b\u2029c\x85d"
REPLIES = [
    Reply(when="Line breaks", pieces=[LINE_BREAKS]),
    Reply(when="Think", pieces=["<think>", "Let me", " see.", "</think>", "It is", " 4."]),
    Reply(when="Check stock", pieces=[*call("A1"), "\n", *call("B2")]),
    Reply(when="Control", pieces=["a", "<|im_start|>", "<think>", "b"]),
    Reply(when="Forever", pieces=["la"], endless=True),
    Reply(when="Fail", then="fail"),
    Reply(),
]


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server on scripted workers. `last_job(model)` is what that model was last asked to do."""
    folder = tmp_path_factory.mktemp("scripts")
    chat = write_script(folder / "chat", replies=REPLIES, vision=True, cached_tokens=2)
    embed = write_script(folder / "embed", task="embed")
    defaults = {"temperature": 0.25, "top_k": 7, "max_tokens": 2}
    template = "{{ greeting }}|{% for m in messages %}{{ m.content }}{% endfor %}"
    models = {
        "chat": {"source": chat, "aliases": ["gpt-4o"]},
        "tuned": {
            "source": write_script(folder / "tuned"),
            "defaults": defaults,
            "chat_template": template,
        },
        "embed": {"source": embed},
        "native": {"source": embed, "native_token_ids": True},
        "rerank": {"source": write_script(folder / "rerank", task="rerank")},
        "owner/never-used:Q4_0": {"source": chat, "context": 512},
    }
    limits = {"messages": 20, "tools": 3, "stop_strings": 4, "choices": 4, "batch_inputs": 6}
    with serve_scripted(models, limits=limits, server={"heartbeat": 120}) as server:
        server.last_job = lambda model="chat": jobs_of(models[model]["source"])[-1]
        yield server
