import openai
import pytest

from tests.api.wire import CHAT, post, user

UNUSED = "owner/never-used:Q4_0"


def test_every_name_is_listed_and_nothing_is_loaded_for_it(scripted):
    post(scripted, CHAT, messages=user("Hi"))
    models = {model.id: model for model in scripted.openai.models.list()}
    assert (models["chat"].max_model_len, models["chat"].task) == (4096, "generate")
    assert (models["gpt-4o"].parent, models["gpt-4o"].state) == ("chat", "ready")
    assert (models[UNUSED].max_model_len, models[UNUSED].state) == (512, "unloaded")


def test_one_model_by_a_name_with_slashes(scripted):
    assert scripted.openai.models.retrieve(UNUSED).id == UNUSED
    assert scripted.http.get(f"/v1/models/{UNUSED}").json()["state"] == "unloaded"
    with pytest.raises(openai.NotFoundError) as refused:
        scripted.openai.models.retrieve("absent")
    assert (refused.value.code, refused.value.type) == ("model_not_found", "invalid_request_error")
