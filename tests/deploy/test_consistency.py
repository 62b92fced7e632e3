"""The deployment files agree with the server and with each other. No outside tool is needed."""

import re
import shutil
import sys
from itertools import combinations

import pytest

from app.config.load import load_settings
from app.config.settings import ServerSettings
from app.state.database import state_folder
from tests.deploy.tools import (
    DOCKER,
    DOCKERFILES,
    dashboard,
    image_environment,
    instructions,
    panel_queries,
    panels,
    read_yaml,
    rules,
    run,
)
from tests.e2e.server import ROOT

each_image = pytest.mark.parametrize("dockerfile", DOCKERFILES, ids=lambda path: path.name)


def copied_into(dockerfile):
    copies = [line.split() for line in instructions(dockerfile, "COPY") if "--from" not in line]
    return {ROOT / source for copy in copies for source in copy[:-1]}


def test_queries_name_real_metrics():
    # Another test holds that file to what the server exports.
    exported = set(re.findall(r"corral_\w+", (ROOT / "tests/interface.txt").read_text()))
    texts = [*(query for _, query in panel_queries()), *(rule["expr"] for rule in rules())]
    texts += [variable["query"] for variable in dashboard()["templating"]["list"]]
    texts.append((DOCKER / "kubernetes/base/scaling.yaml").read_text())
    named = set(re.findall(r"corral_\w+", " ".join(texts)))

    assert {re.sub(r"_(bucket|sum|count)$", "", name) for name in named} <= exported


def test_every_alert_is_tested_and_documented():
    names = {rule["alert"] for rule in rules()}
    tests = read_yaml("prometheus/alerts.test.yml")["tests"]

    assert {case["alertname"] for test in tests for case in test["alert_rule_test"]} == names
    assert set(re.findall(r"`(Corral\w+)`", (ROOT / "docs/operations.md").read_text())) == names


def test_panels_do_not_overlap():
    def cells(panel):
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        return {(column, row) for column in range(x, x + width) for row in range(y, y + height)}

    for one, other in combinations(dashboard()["panels"], 2):
        assert one["id"] != other["id"]
        assert one["title"] != other["title"]
        assert not cells(one) & cells(other)


def test_every_panel_has_a_description_and_a_unit():
    for title, panel in panels().items():
        assert panel["description"].endswith("."), title
        assert panel["fieldConfig"]["defaults"]["unit"], title


def test_every_selector_follows_the_chosen_server():
    for title, query in panel_queries():
        assert not re.search(r'corral_\w+\b(?![{|"])', query), title
        assert all("$instance" in labels for labels in re.findall(r"\{.*?\}", query)), title


def test_the_dashboard_starts_on_the_provisioned_data_source():
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    scraping = read_yaml("prometheus/prometheus.yml")["global"]

    assert dashboard()["templating"]["list"][0]["current"]["value"] == source["uid"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]


def test_stacked_means_share_a_denominator():
    # Embeddings have no decode time, so each phase's own count would not add up to a request.
    queries = [query for title, query in panel_queries() if title.startswith("Where a request")]

    assert len({query.partition(" / ")[2] for query in queries}) == 1 < len(queries)


def test_compose_outwaits_the_drain():
    settings = load_settings(DOCKER / "corral.toml", environ={})
    grace = read_yaml("compose.yaml")["services"]["corral"]["stop_grace_period"]

    # Models get 30 s more to save their caches.
    assert int(grace.removesuffix("s")) >= settings.server.drain_timeout + 30 + 10


def test_compose_mounts_no_single_file_which_a_reload_would_find_stale():
    mounts = read_yaml("compose.yaml")["services"]["corral"]["volumes"]

    assert not any((DOCKER / mount.partition(":")[0]).is_file() for mount in mounts)


def test_compose_shows_its_metrics_to_no_web_page():
    services = read_yaml("compose.yaml")["services"]

    assert "ports" not in services["prometheus"]
    assert "--web.cors.origin=none" in services["prometheus"]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_ENFORCE_DOMAIN"] == "true"


def test_grafana_fetches_no_plugins():
    grafana = read_yaml("compose.yaml")["services"]["grafana"]

    assert grafana["environment"]["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"
    # A slim image would then have no Prometheus data source.
    assert re.fullmatch(r"grafana/grafana:\d+\.\d+\.\d+", grafana["image"])


def test_kubernetes_outwaits_the_drain():
    settings = load_settings(DOCKER / "kubernetes/base/corral.toml", environ={})
    pod = read_yaml("kubernetes/base/deployment.yaml")["spec"]["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]

    assert pod["terminationGracePeriodSeconds"] >= int(pause) + settings.server.drain_timeout + 10


def test_the_images_keep_their_state_in_the_volume(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", image_environment()["XDG_STATE_HOME"])
    assert state_folder(ServerSettings()).is_relative_to("/data")


def test_the_images_copy_exactly_the_files_that_reach_the_build():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    sent = {path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])}
    copied = [copied_into(dockerfile) for dockerfile in DOCKERFILES]

    assert set().union(*copied) == sent
    assert all(copied[0] <= files for files in copied)


@each_image
def test_an_image_copies_the_scripts_that_it_runs(dockerfile, tmp_path):
    (tmp_path / "scripts").mkdir()
    for path in copied_into(dockerfile):
        if path.parent.name == "scripts":
            shutil.copy(path, tmp_path / "scripts")

    run(sys.executable, "-ESm", "scripts.wheel", "--help", cwd=tmp_path)


@each_image
def test_the_images_start_alike(dockerfile):
    for keyword in ("ENV", "USER", "VOLUME", "HEALTHCHECK", "ENTRYPOINT", "CMD"):
        own = [line for line in instructions(dockerfile, keyword) if "LD_LIBRARY_PATH" not in line]
        assert own == instructions(DOCKERFILES[0], keyword) != []


def test_the_server_listens_on_the_exposed_port():
    server = load_settings(environ=image_environment()).server

    assert [server.host, str(server.port)] == ["0.0.0.0", *instructions(DOCKERFILES[0], "EXPOSE")]
