"""What only llama.cpp can tell the page. A loopback RPC device stands in for a GPU."""

import re

import pytest

from tests.api.web.browser.steps import ask, expect, row
from tests.api.wire import CHAT, post, user
from tests.e2e.server import serve
from tests.fakes.rpc import RpcServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny_model):
    model = {"source": tiny_model, "context": 512, "devices": ["RPC0"]}
    with (
        RpcServer(memory=8 * 2**30) as gpu,
        serve({"tiny": model}, pool={"rpc_servers": [gpu.address]}) as server,
    ):
        yield server


def test_a_gpu_has_a_card_and_a_model_says_why_it_is_there(visit, server):
    post(server, "/admin/models/load", model="tiny")
    page = visit(server, "pool")
    card = page.locator(".device").filter(has_text="RPC0")
    expect(card).to_contain_text(re.compile(r"of 8 GiB.*Weights [1-9].*KV cache [1-9]"))
    placement = row(page, "tiny").locator("summary")
    expect(placement).to_have_text("3 of 3 layers on RPC0. Every layer fits on RPC0.")
    placement.click()
    expect(page.get_by_text("“context” is set.")).to_be_visible()


def test_a_full_context_is_explained(visit, server):
    page = visit(server, "chat")
    page.route("**/chat/completions", endless)
    reply = ask(page, "A long question. " * 20)
    expect(reply).to_contain_text("The context is full, at 512 tokens. Start a new chat")
    expect(reply).not_to_contain_text("Cut off")


def test_a_cache_miss_has_its_cause(visit, server):
    later = [{"role": "assistant", "content": "Noted."}, *user("Go on.")]
    for ending in ("One. ", "Two. "):
        post(server, CHAT, messages=[*user("A recipe. " * 25 + ending * 20), *later], max_tokens=1)
    page = visit(server, "pool")
    first, second = (page.locator(".request").nth(index) for index in (1, 0))
    expect(first).to_contain_text("Cache miss: a new conversation")
    expect(second).to_contain_text(re.compile(r"Cache miss: changed at token \d+, in message 0"))


def endless(route):
    """Random weights may end a reply at any token."""
    route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True})
