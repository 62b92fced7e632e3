import pytest

ROUTE = "/v1/completions"
BODY = b'{"model": "absent", "prompt": "a"}'
# The route was reached, read the body and looked for the model.
REACHED = 404
FORM = {"content-type": "application/x-www-form-urlencoded"}
PAGE = "https://app.example"


@pytest.mark.parametrize(
    "headers",
    [
        pytest.param({}, id="no content type"),
        pytest.param(FORM, id="curl -d"),
        pytest.param({"content-type": "text/plain", "sec-fetch-mode": "cors"}, id="Node's fetch"),
        pytest.param({"origin": "http://127.0.0.1:8000"}, id="our page"),
        pytest.param({"origin": PAGE, "sec-fetch-site": "same-origin"}, id="our page by proxy"),
        *({"host": host} for host in ["LOCALHOST:1", "[::1]:1", "10.0.0.7", "corral:8000"]),
        *({"host": host} for host in ["host.docker.internal", "corral.ai.svc.cluster.local."]),
    ],
    ids=str,
)
async def test_a_keyless_server_serves_its_own_user(connect, headers):
    assert (await connect().post(ROUTE, content=BODY, headers=headers)).status_code == REACHED


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": PAGE, "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
        {"referer": PAGE, **FORM},
        {"accept": "text/html", "content-type": "text/plain"},
        {"host": "app.example:8000", "sec-fetch-site": "same-origin"},
        {"host": "127.0.0.1.app.example", "origin": "http://127.0.0.1.app.example"},
    ],
    ids=str,
)
async def test_a_keyless_server_refuses_other_sites_pages(connect, headers):
    reply = await connect().post(ROUTE, content=BODY, headers=headers)
    assert reply.status_code == 403
    assert "or set a key" in reply.json()["error"]["message"]


async def test_a_link_to_the_page_and_a_load_balancers_probe_work(connect):
    client = connect()
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    assert (await client.get("/", headers=link)).status_code == 200
    assert (await client.get("/health", headers={"host": "app.example"})).status_code == 200


@pytest.mark.parametrize("server", [{"allowed_hosts": ["*.Example"]}, {"api_key": "k"}])
async def test_a_domain_name_works_once_allowed_or_with_a_key(connect, server):
    headers = {"host": "app.example", "x-api-key": "k"}
    assert (await connect(**server).get("/v1/models", headers=headers)).status_code == 200


@pytest.mark.parametrize("server", [{}, {"api_key": "k"}, {"cors_origins": ["https://b.example"]}])
async def test_cors_is_closed_unless_the_origin_is_listed(connect, server):
    headers = {"origin": PAGE, "access-control-request-method": "POST"}
    reply = await connect(**server).options(ROUTE, headers=headers)
    assert reply.is_client_error
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(("server", "status"), [({}, REACHED), ({"api_key": "k"}, 401)])
async def test_a_listed_origin_may_call_and_read_errors(connect, server, status):
    client = connect(cors_origins=[PAGE], **server)
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    assert (await client.options(ROUTE, headers={"origin": PAGE, **asking})).status_code == 200
    reply = await client.post(ROUTE, content=BODY, headers={"origin": PAGE})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
    assert reply.headers["access-control-expose-headers"] == "*"


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("vscode-webview://*", "vscode-webview://1f0c", "https://vscode-webview"),
        ("http://localhost:*", "http://localhost:5173", "http://localhost.example"),
        ("http://localhost:*", "http://localhost", "http://localhost:1.example"),
        ("https://*.a.example", "https://x.y.a.example", "https://xa.example"),
        ("https://*.a.example", "https://x.a.example", "https://x.a.example.b.example"),
    ],
)
async def test_an_origin_may_have_a_wildcard(connect, entry, allowed, refused):
    client = connect(cors_origins=[entry])
    good, bad = [
        await client.post(ROUTE, content=BODY, headers={"origin": each})
        for each in (allowed, refused)
    ]
    assert (good.status_code, good.headers["access-control-allow-origin"]) == (REACHED, allowed)
    assert bad.status_code == 403 and "access-control-allow-origin" not in bad.headers
