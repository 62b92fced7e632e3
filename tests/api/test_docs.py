import re
from pathlib import Path

import pytest

from app.api.classify import ClassifyBody
from app.api.openai.chat import ChatCompletionBody
from app.api.openai.completions import CompletionBody
from app.api.openai.embeddings import EmbeddingBody
from app.api.rerank import RerankBody
from app.api.tokenize import DetokenizeBody, TokenizeBody
from app.service.reply_processor import ReplyProfile, ReplyTimings
from tests.api.wire import CHAT, COMPLETIONS, post, user

ROOT = Path(__file__).parents[2]
BODIES = (
    ChatCompletionBody, CompletionBody, EmbeddingBody, RerankBody, ClassifyBody, TokenizeBody,
    DetokenizeBody,
)  # fmt: skip


@pytest.fixture(scope="module")
def openapi(scripted):
    return scripted.http.get("/openapi.json").json()


def quoted(text):
    return set(re.findall(r"`(\w+)`", text))


@pytest.mark.parametrize("body", BODIES)
def test_every_field_is_explained_in_the_schema_the_manual_or_the_example_config(openapi, body):
    schemas = openapi["components"]["schemas"]
    explained = {
        name
        for name, field in schemas[body.__name__]["properties"].items()
        if "description" in field or "description" in schemas.get(referent(field), ())
    }
    explained |= quoted(str(schemas[body.__name__]))
    for page in ("api.md", "chat.md"):
        explained |= quoted((ROOT / "docs" / page).read_text())
    defaults = (ROOT / "config.example.toml").read_text().partition("[models.chat.defaults]")[2]
    explained |= set(re.findall(r"^#(\w+) =", defaults, re.MULTILINE))
    assert set(body.model_fields) - explained == set()


def referent(field):
    return field.get("$ref", "").rpartition("/")[2]


def test_the_manual_names_every_refused_field():
    refused = {name for body in BODIES for name in body.unsupported}
    assert refused - quoted((ROOT / "docs" / "api.md").read_text()) == set()


@pytest.mark.parametrize("reply", [ReplyProfile, ReplyTimings])
def test_the_schema_lists_every_timing(openapi, reply):
    listed = openapi["components"]["schemas"][reply.__name__]["properties"]
    assert set(listed) == set(reply.__annotations__)


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"messages": user("Think"), "logprobs": True, "top_logprobs": 1, "profile": True}),
        (COMPLETIONS, {"echo": True, "logprobs": 1}),
        ("/v1/embeddings", {"model": "embed"}),
        ("/v1/rerank", {"model": "rerank", "return_documents": True}),
        ("/v1/classify", {}),
        ("/tokenize", {"with_pieces": True}),
        ("/detokenize", {}),
        ("/apply-template", {}),
    ],
)
def test_each_example_works_and_its_reply_matches_its_schema(scripted, openapi, path, extra):
    from jsonschema import Draft202012Validator

    operation = openapi["paths"][path]["post"]
    body = operation["requestBody"]["content"]["application/json"]["schema"]
    name = body.get("anyOf", [body])[0]["$ref"].split("/")[-1]
    [example] = openapi["components"]["schemas"][name]["examples"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator({**schema, "components": openapi["components"]})
    validator.validate(post(scripted, path, **{**example, **extra}))
    assert not validator.is_valid({})
    assert set(operation["responses"]) == {"200", "4XX", "5XX"}


def test_each_example_matches_its_own_schema(openapi):
    from jsonschema import Draft202012Validator

    for schema in openapi["components"]["schemas"].values():
        for example in schema.get("examples", ()):
            Draft202012Validator({**schema, "components": openapi["components"]}).validate(example)
