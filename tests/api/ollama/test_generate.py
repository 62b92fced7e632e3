import pytest

from app.api.ollama.prompts import Context, fill
from app.api.ollama.request import OllamaChatBody
from app.core.errors import InvalidRequestError
from tests.api.ollama.test_routes import lines, text_of, whole
from tests.api.wire import user

GENERATE = "/api/generate"


def test_a_context_continues_as_the_same_chat_would(scripted):
    first = whole(scripted, GENERATE, prompt="My dog is Börzo 🐕.", system="Be brief.")
    assert all(0 <= number < 2**31 for number in first["context"])
    *_, second = lines(scripted, GENERATE, prompt="Name?", context=first["context"])
    whole(scripted, GENERATE, prompt="Again?", context=second["context"])
    continued = text_of(scripted.last_job())
    answer = {"role": "assistant", "content": "Hello there."}
    turns = [*user("My dog is Börzo 🐕."), answer, *user("Name?"), answer, *user("Again?")]
    whole(scripted, messages=[{"role": "system", "content": "Be brief."}, *turns])
    assert continued == text_of(scripted.last_job())


def test_a_context_of_tokens_is_read_and_a_cut_one_refused(scripted):
    context = whole(scripted, GENERATE, prompt="Name?", context=[257, *b"Borzo"])["context"]
    assert "user\nBorzo\n\nName?" in text_of(scripted.last_job())
    cut = scripted.http.post(
        GENERATE, json={"model": "chat", "prompt": "a", "context": context[:2]}
    )
    assert (cut.status_code, "'context' is damaged" in cut.text) == (400, True)


def test_a_context_that_is_nested_too_deeply_is_refused(scripted):
    text = b'["a",[],' + b"[" * 100_000
    context = [int.from_bytes(text[at : at + 4]) for at in range(0, len(text), 4)]
    reply = scripted.http.post(GENERATE, json={"model": "chat", "prompt": "a", "context": context})
    assert (reply.status_code, "'context' is damaged" in reply.text) == (400, True)


def test_a_template_replaces_the_models(scripted):
    first = whole(scripted, GENERATE, prompt="a", template="{{ .Prompt }}")
    assert text_of(scripted.last_job()) == "a"
    whole(scripted, GENERATE, prompt="b", template="Q:{{.Prompt}} A:", context=first["context"])
    assert text_of(scripted.last_job()) == "Q:a A:Hello there.Q:b A:"


def test_a_gap_has_no_place_for_a_system_prompt(scripted):
    body = {"model": "chat", "prompt": "a", "suffix": "b", "system": "c", "stream": False}
    reply = scripted.http.post(GENERATE, json=body)
    assert (reply.headers["x-skipped-options"], "context" in reply.json()) == ("system", False)
    assert (text_of(scripted.last_job()), scripted.last_job().prompt.suffix) == ("a", "b")


@pytest.mark.parametrize(
    ("template", "system", "filled"),
    [
        ("{{ if .System }}<{{ .System }}>{{ else }}-{{ end }}{{ .Prompt }}", "s", "<s>{{ p }}"),
        ("{{ if .System }}<{{ .System }}>{{ else }}-{{ end }}{{ .Prompt }}", "", "-{{ p }}"),
        ("a \n{{- .Suffix -}}\n b{{/* why */}}{{ .Response }}never", "", "axb"),
        ("{{ if .Response }}{{ .Response }}{{ end }}end", "", "end"),
    ],
)
def test_go_templates(template, system, filled):
    assert fill(template, Context(system), "{{ p }}", "x") == filled


@pytest.mark.parametrize(
    "template",
    ["{{ range .Messages }}{{ end }}", "{{ if .System }}", "{{ end }}", "{{ .Prompt", "{{" * 5000],
)
def test_other_templates_are_refused(template):
    with pytest.raises(InvalidRequestError, match="'template'"):
        fill(template, Context(), "p", "")


@pytest.mark.parametrize(
    ("think", "thinks", "effort"),
    [("xhigh", True, "xhigh"), ("Ultra", True, "max"), ("none", False, None), ("deep", True, None)],
)
def test_every_level_of_thinking_is_taken(think, thinks, effort):
    chat = OllamaChatBody(model="m", think=think).to_request("m")
    assert (chat.enable_thinking, chat.reasoning_effort) == (thinks, effort)
