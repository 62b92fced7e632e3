"""Each deployment file passes its own tool's checks."""

import json
import os

import pytest
import yaml

from tests.deploy.tools import DOCKER, DOCKERFILES, instructions, read_yaml, run
from tests.e2e.server import ROOT

pytestmark = pytest.mark.slow

GROUPS = {"VIDEO_GID": "44", "RENDER_GID": "110"}
OVERRIDES = [[], ["compose.cuda.yaml"], ["compose.rocm.yaml"], ["compose.vulkan.yaml"]]


def compose(*overrides, **variables):
    files = [f"--file={name}" for name in ("compose.yaml", *overrides)]
    arguments = [*files, f"--env-file={os.devnull}", "config", "--format=json"]
    return json.loads(run("docker-compose", *arguments, cwd=DOCKER, env=variables))


def test_hadolint_passes():
    run("hadolint", *DOCKERFILES, cwd=ROOT)


@pytest.mark.parametrize(
    ("overrides", "dockerfile"), list(zip(OVERRIDES, DOCKERFILES, strict=True))
)
def test_compose_accepts_each_combination(overrides, dockerfile):
    services = compose(*overrides, **GROUPS)["services"].values()

    ((build, pulls),) = [(s["build"], s["pull_policy"]) for s in services if "build" in s]
    assert pulls == "never"
    assert f"{build['context']}/{build['dockerfile']}" == str(dockerfile)
    ports = [port for service in services for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for volume in (volume for service in services for volume in service["volumes"]):
        assert volume["type"] == "volume" or (DOCKER / volume["source"]).exists()


def test_rocm_asks_for_its_groups_and_defaults_no_override():
    with pytest.raises(AssertionError, match="getent group"):
        compose("compose.rocm.yaml")
    environment = compose("compose.rocm.yaml", **GROUPS)["services"]["corral"]["environment"]
    assert environment["HSA_OVERRIDE_GFX_VERSION"] is None


def test_vulkan_gets_the_render_nodes_and_their_group():
    with pytest.raises(AssertionError, match="getent group render"):
        compose("compose.vulkan.yaml")
    corral = compose("compose.vulkan.yaml", RENDER_GID="110")["services"]["corral"]
    assert corral["group_add"] == ["110"]
    assert "/dev/dri" in json.dumps(corral["devices"])
    assert corral["environment"]["GGML_VK_VISIBLE_DEVICES"] is None


def test_cuda_takes_the_version_that_is_asked_for_and_not_the_hosts():
    def version(**variables):
        corral = compose("compose.cuda.yaml", **variables)["services"]["corral"]
        return corral["build"]["args"]["CUDA_VERSION"]

    assert version(CUDA_IMAGE_VERSION="13.0.2") == "13.0.2"
    default = f"CUDA_VERSION={version(CUDA_VERSION='12.4')}"
    assert default in instructions(ROOT / "Dockerfile.cuda", "ARG")


@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ({}, "none"),
        ({"CORRAL_API_KEY": "sk-one"}, "sk-one"),
        ({"CORRAL_API_KEY": "sk-one", "CORRAL_ADMIN_KEY": "sk-root"}, "sk-root"),
        ({"CORRAL_ADMIN_KEY": "sk-root", "SCRAPE_KEY": "sk-two"}, "sk-two"),
    ],
)
def test_prometheus_is_handed_a_key(variables, key):
    project = compose(**variables)
    (mount,) = project["services"]["prometheus"]["configs"]
    (job,) = read_yaml("prometheus/prometheus.yml")["scrape_configs"]

    assert mount["target"] == job["authorization"]["credentials_file"]
    assert project["configs"][mount["source"]]["content"] == key
    corral = project["services"]["corral"]["environment"]
    assert corral["CORRAL_METRICS_KEY"] == variables.get("SCRAPE_KEY", "")
    # Or Prometheus would keep its old key after the next `up`.
    assert key in project["services"]["prometheus"]["environment"].values()


def test_the_alerts_pass_their_unit_tests():
    run("promtool", "check", "rules", "--lint-fatal", DOCKER / "prometheus/alerts.yml")
    run("promtool", "test", "rules", DOCKER / "prometheus/alerts.test.yml")


@pytest.mark.parametrize(
    ("overlay", "tag", "gpus"),
    [
        ("base", "cpu", []),
        ("single", "cpu", []),
        ("cuda", "cuda", ["nvidia.com/gpu"]),
        ("rocm", "rocm", ["amd.com/gpu"]),
    ],
)
def test_kubernetes_manifests_match_the_schemas(tmp_path, overlay, tag, gpus):
    manifests = tmp_path / "manifests.yaml"
    manifests.write_text(run("kubectl", "kustomize", DOCKER / "kubernetes" / overlay))
    objects = {each["kind"]: each for each in yaml.safe_load_all(manifests.read_text())}

    report = run("kubernetes-validate", "--strict", manifests)

    # A kind that has no schema only gets a warning.
    assert report.count("passed for resource") == len(objects)
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"corral:{tag}"
    assert container["resources"]["limits"].keys() == {"cpu", "memory", *gpus}
