import re

import pytest


@pytest.mark.parametrize("sent", ["", "/llm"], ids=["stripped by the proxy", "kept"])
async def test_routes_and_keys_work_behind_a_prefix(connect, sent):
    client = connect(root_path="/llm", api_key="k", admin_key="root")
    key = {"x-api-key": "k"}
    for path in ("/", "/static/main.js", "/health"):
        assert (await client.get(sent + path)).status_code == 200
    assert (await client.get(f"{sent}/v1/models")).status_code == 401
    assert (await client.get(f"{sent}/v1/models", headers=key)).status_code == 200
    assert (await client.get(f"{sent}/admin/models", headers=key)).status_code == 403
    docs = (await client.get(f"{sent}/docs", headers=key)).text
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", docs)
    assert "/llm/openapi.json" in links and all(link.startswith("/llm/") for link in links)
    for link in links:
        assert (await client.get(sent + link.removeprefix("/llm"), headers=key)).status_code == 200


async def test_the_bare_prefix_leads_to_the_page_whose_links_are_relative(connect):
    reply = await connect(root_path="/llm").get("/llm", follow_redirects=True)
    assert (reply.status_code, reply.url.path) == (200, "/llm/")


@pytest.mark.parametrize("prefix", ["", "/llm"])
async def test_v1_may_be_left_out_or_added_and_keys_still_hold(connect, prefix):
    client, key = connect(root_path=prefix, api_key="k", admin_key="root"), {"x-api-key": "k"}
    assert (await client.get(f"{prefix}/v1/health")).status_code == 200
    assert (await client.get(f"{prefix}/models")).status_code == 401
    assert (await client.get(f"{prefix}/models/m", headers=key)).json()["id"] == "m"
    assert (await client.get(f"{prefix}/v1/admin/models", headers=key)).status_code == 403
    assert (await client.get(f"{prefix}/v1/nothing", headers=key)).status_code == 404
    for path in ("chat/completions", "completions", "embeddings", "responses", "messages"):
        short, full = [
            await client.post(f"{prefix}{version}/{path}", json={"model": 1}, headers=key)
            for version in ("", "/v1")
        ]
        assert (short.status_code, short.json()["error"]) == (400, full.json()["error"])
