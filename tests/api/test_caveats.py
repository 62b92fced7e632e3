from dataclasses import replace

import httpx2
import pytest
from msgspec import structs

from app.chat.chat_model import ChatModel
from app.config.settings import Settings
from app.core.caller import Caveat, Caveats
from app.main import create_app
from app.service import service
from tests.api.wire import CHAT, COMPLETIONS, user
from tests.fakes.pool import scripted_pool, write_script

ROUTES = {
    CHAT: {"messages": user("Hi")},
    COMPLETIONS: {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/apply-template": {"messages": user("Hi")},
}


@pytest.fixture
async def relaxing(tmp_path, monkeypatch):
    """A client of an app in this process, whose every grammar has relaxed two keywords."""
    prepare, output_grammar = ChatModel.prepare, service.output_grammar

    def relaxed(grammar):
        return grammar and structs.replace(grammar, relaxed=("uniqueItems", "$dynamicRef"))

    def prepare_relaxed(*arguments):
        chat = prepare(*arguments)
        return replace(chat, grammar=relaxed(chat.grammar))

    monkeypatch.setattr(ChatModel, "prepare", prepare_relaxed)
    monkeypatch.setattr(service, "output_grammar", lambda *given: relaxed(output_grammar(*given)))
    settings = Settings(models={"m": {"source": write_script(tmp_path / "m")}})
    app = create_app(settings, make_pool=scripted_pool)
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1")
    async with app.state.pool, client:
        yield client


async def test_every_route_names_relaxed_keywords_streamed_or_not(relaxing):
    for path, body in ROUTES.items():
        for stream in (False, True):
            reply = await relaxing.post(path, json={**body, "stream": stream, "json_schema": {}})
            assert reply.status_code == 200, reply.text
            assert reply.headers["x-relaxed-keywords"] == "$dynamicRef, uniqueItems", path
        assert "x-relaxed-keywords" not in (await relaxing.post(path, json=body)).headers


def test_a_header_stays_short_and_on_one_line():
    caveats = Caveats()
    caveats.add(Caveat.SKIPPED_TOOLS, [])
    caveats.add(Caveat.RELAXED_KEYWORDS, ["a\r\nb", "c" * 100])
    caveats.add(Caveat.RELAXED_KEYWORDS, (f"d{number}" for number in range(100)))
    [listed] = caveats.headers().values()
    assert listed.split(", ")[:3] == ["a%0D%0Ab", "c" * 64, "d0"]
    assert len(listed.split(", ")) == 16


def test_a_reason_goes_only_to_the_log(caplog):
    caveats = Caveats()
    caveats.add(Caveat.UNENFORCED_GRAMMARS, ["edit"], "it never\nends")
    assert caveats.headers() == {"x-unenforced-grammars": "edit"}
    assert r"edit ('it never\nends')" in caplog.text
