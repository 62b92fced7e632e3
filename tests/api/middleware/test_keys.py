import re

import pytest

KEYS = {"ann": "ann-key", "bob": "bob-key"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (bearer("ann-key"), 200),
        ({"authorization": "bearer  bob-key"}, 200),
        ({"x-api-key": "bob-key"}, 200),
        ({"x-api-key": "bob-key", **bearer("placeholder")}, 200),
        ({}, 401),
        (bearer("ann"), 401),
        (bearer("ann-key2"), 401),
        ({"authorization": "Basic ann-key"}, 401),
        ({"x-api-key": "clé".encode()}, 401),
    ],
)
async def test_a_key_in_either_header(connect, headers, status):
    assert (await connect(api_keys=KEYS).get("/v1/models", headers=headers)).status_code == status


async def test_only_the_probes_and_the_page_are_open(connect):
    client = connect(api_keys=KEYS)
    routes = [
        (method, path) for path, item in client.app.openapi()["paths"].items() for method in item
    ]
    others = ["/", "/static/main.js", "/docs", "/openapi.json", "/no/such/route"]
    open_paths = set()
    for method, path in [*routes, *(("get", path) for path in others)]:
        if (await client.request(method, re.sub(r"\{.*?\}", "x", path))).status_code != 401:
            open_paths.add(path)
    assert open_paths == {"/", "/static/main.js", "/health", "/ready"}


@pytest.mark.parametrize("path", ["/", "/health", "/static/main.js", "/metrics"])
async def test_an_open_path_takes_no_body_without_a_key(connect, path):
    client = connect(api_keys=KEYS, public_metrics=True)
    assert (await client.post(path, content=b"{}")).status_code == 401


@pytest.mark.parametrize(
    ("keys", "depth", "warned"), [(KEYS, 100, True), (KEYS, 2048, False), (["one"], 100, False)]
)
async def test_a_queue_that_one_key_can_fill_warns(connect, caplog, keys, depth, warned):
    connect({"queue_depth": depth}, api_keys=keys)
    assert ("shut the others out" in caplog.text) == warned


async def test_a_refusal_speaks_the_routes_dialect_and_is_counted(connect):
    client = connect(api_key="k", public_metrics=True)
    assert (await client.post("/v1/completions")).json()["error"]["code"] == "invalid_api_key"
    assert (await client.post("/v1/messages")).json()["type"] == "error"
    assert re.search(r'reason="unauthorized"\} 2', (await client.get("/metrics")).text)


@pytest.mark.parametrize(
    ("server", "key", "admin", "models"),
    [
        ({"api_keys": KEYS}, "ann-key", 403, 200),
        ({"api_keys": KEYS}, "anything", 401, 401),
        ({"api_key": "k", "metrics_key": "scrape"}, "k", 200, 200),
        ({"api_key": "k", "metrics_key": "scrape"}, "scrape", 401, 401),
        ({"api_key": "k", "admin_key": "k"}, "k", 200, 200),
        ({"api_keys": KEYS, "admin_key": "root"}, "ann-key", 403, 200),
        ({"api_keys": KEYS, "admin_key": "root"}, "root", 200, 200),
        ({"admin_key": "root"}, "anything", 401, 200),
        ({}, "anything", 200, 200),
    ],
)
async def test_the_admin_key(connect, server, key, admin, models):
    client = connect(**server)
    assert (await client.get("/admin/models", headers=bearer(key))).status_code == admin
    assert (await client.get("/v1/models", headers=bearer(key))).status_code == models


async def test_none_of_several_keys_is_an_admin_on_any_route(connect):
    client = connect(api_keys=KEYS)
    for path, item in client.app.openapi()["paths"].items():
        for method in item if path.startswith(("/admin", "/api/pull", "/api/delete")) else ():
            reply = await client.request(method, path, headers=bearer("ann-key"))
            is_refused = reply.status_code == 403 and "Set server.admin_key" in reply.text
            assert is_refused == (path != "/admin/usage"), path


@pytest.mark.parametrize("header", ["forwarded", "x-forwarded-for", "x-real-ip"])
@pytest.mark.parametrize(("server", "status"), [({}, 403), ({"api_key": "k"}, 400)])
async def test_a_proxys_clients_need_a_key_to_pull_or_delete(connect, header, server, status):
    client, headers = connect(**server), {header: "192.0.2.1", **bearer("k")}
    for route in (
        "POST /admin/models/pull", "POST /admin/models/delete", "POST /api/pull",
        "DELETE /api/delete",
    ):  # fmt: skip
        reply = await client.request(*route.split(), json={}, headers=headers)
        assert reply.status_code == status, route
    assert (await client.get("/admin/models", headers=headers)).is_success


@pytest.mark.parametrize(
    ("server", "key", "seen"),
    [
        ({"api_keys": KEYS}, "ann-key", "ann"),
        ({"api_keys": KEYS, "admin_key": "root"}, "bob-key", "bob"),
        ({"api_keys": KEYS, "admin_key": "root"}, "root", "ann bob admin anonymous"),
        ({"api_keys": KEYS, "metrics_key": "scrape"}, "scrape", "ann bob anonymous"),
        ({"api_keys": KEYS, "metrics_key": "scrape"}, "ann-key", "ann"),
        ({"api_keys": KEYS, "public_metrics": True}, "none", "ann bob anonymous"),
        ({"admin_key": "root"}, "none", "anonymous"),
    ],
)
async def test_a_key_reads_only_its_own_metrics(connect, server, key, seen):
    text = (await connect(**server).get("/metrics", headers=bearer(key))).text
    assert set(re.findall(r'key="(.*?)"', text)) == set(seen.split())
    assert "corral_pool_requests_running" in text
