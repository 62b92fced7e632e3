import pytest

from app.config.model import ModelSettings
from app.core.errors import InvalidRequestError, ModelNotFoundError
from app.core.jobs import Load
from app.pool.names import Names
from tests.pool.harness import running

ADAPTERS = {"sql": {"path": "/sql.gguf"}, "tone": {"path": "/tone.gguf", "fixed": True}}
MODELS = {
    "owner/chat:Q4_0": ModelSettings(source="a", aliases=("gpt",), adapters=ADAPTERS),
    "embed": ModelSettings(source="b"),
    "big": ModelSettings(source="c"),
}


@pytest.mark.parametrize(
    ("name", "adapter"),
    [("owner/chat:Q4_0", None), ("gpt", None), ("owner/chat:Q4_0:sql", "sql"), ("gpt:sql", "sql")],
)
def test_ids_aliases_and_adapters(name, adapter):
    target = Names(MODELS, None).find(name)
    assert (target.id, target.adapter) == ("owner/chat:Q4_0", adapter)


@pytest.mark.parametrize("name", ["gpt:tone", "gpt:", "a", "/sql.gguf", "x" * 10**6], ids=len)
def test_any_other_name_is_refused_with_the_choices(name):
    with pytest.raises(ModelNotFoundError, match=r"Available models: .*embed") as caught:
        Names(MODELS, "big").find(name)
    assert len(caught.value.message) < 300


@pytest.mark.parametrize(
    ("default", "task", "known", "expected"),
    [
        (None, "generate", {}, "owner/chat:Q4_0"),
        ("big", "generate", {"owner/chat:Q4_0": "generate"}, "big"),
        ("embed", "generate", {"embed": "embed"}, "owner/chat:Q4_0"),
        (None, "embed", {}, "embed"),
        (None, "embed", {"big": "embed"}, "big"),
        ("big", "embed", {"big": "embed", "embed": "embed"}, "big"),
        ("big", "embed", {"big": "generate", "embed": "embed"}, "embed"),
    ],
)
def test_default_model(default, task, known, expected):
    assert Names(MODELS, default).default(task, known).id == expected


@pytest.mark.parametrize("task", ["embed", "rerank"])
@pytest.mark.parametrize(
    ("default", "able"), [(None, ["embed", "big"]), ("gpt", ["embed", "big"]), ("big", ["embed"])]
)
def test_no_model_is_picked_from_several_that_give_vectors_or_scores(task, default, able):
    known = {"owner/chat:Q4_0": "generate"} | dict.fromkeys(able, task)
    with pytest.raises(InvalidRequestError, match=f"could {task}: (embed, big|big, embed)\\. "):
        Names(MODELS, default).default(task, known)


def test_no_default_can_do_the_task():
    with pytest.raises(ModelNotFoundError, match="rerank"):
        Names(MODELS, None).default("rerank", dict.fromkeys(MODELS, "generate"))


async def test_the_default_is_read_from_the_files_whatever_has_loaded(tmp_path):
    tasks = {"a": "embed", "broken": "embed", "b": "generate", "c": "rerank", "d": "embed"}
    models = {name: {"script": {"task": task}} for name, task in tasks.items()}
    async with running(tmp_path, models) as h:
        (tmp_path / "broken.json").write_text("{")
        await h.pool.load("d")
        with pytest.raises(InvalidRequestError, match="several could embed: a, d"):
            await h.pool.choose(None, "embed")
        assert (await h.pool.choose(None, "rerank")).id == "c"
        # It may be the chat model, so its error is better than another model's answer.
        assert (await h.pool.choose(None, "generate")).id == "broken"
        assert not any(h.commands(name, Load) for name in "abc")
