import json
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.tools import free_port
from tests.e2e.server import PATIENCE, ROOT, clean_environment, to_toml, wait_until
from tests.fakes.tiny_models import write_tiny_model

KEY = "sk-cluster"
CONTEXT = 2**17


class Cluster:
    def __init__(self, process, http):
        self.process = process
        self.http = http

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def metric(self, name, **labels):
        """Each replica's value."""
        text = self.http.get("/metrics").raise_for_status().text
        wanted = "".join(line for line in text.splitlines(True) if line.startswith(name))
        return {
            sample.labels["replica"]: sample.value
            for family in text_string_to_metric_families(wanted)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        }

    def holders(self, model):
        states = self.metric("corral_model_state", model=model, state="ready")
        return [replica for replica, ready in states.items() if ready]

    def replicas(self):
        return set(self.metric("corral_pool_requests_running"))

    def is_up(self):
        assert self.process.poll() is None, "Ray exited"
        with suppress(httpx2.TransportError):
            return self.http.get("/ready").is_success


def serve_config(folder, port):
    """docker/ray.yaml, cut down to one machine and made quick to scale."""
    model = write_tiny_model(folder / "tiny.gguf", context=CONTEXT)
    table = {"source": model, "context": CONTEXT, "threads": 1, "batch_threads": 1}
    sections = {
        "server": {"api_key": KEY, "drain_timeout": 1},
        "limits": {"body_size": "1MB"},
        "models": {"a": {**table, "aliases": ["alias"]}, "b": table},
    }
    path = folder / "corral.toml"
    path.write_text("".join(f"{name} = {to_toml(value)}\n" for name, value in sections.items()))
    config = yaml.safe_load((ROOT / "docker/ray.yaml").read_text())
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    (application,) = config["applications"]
    application["args"]["config"] = str(path)
    (replica,) = application["deployments"]
    replica.update(ray_actor_options={"num_gpus": 0}, max_replicas_per_node=2)
    replica["autoscaling_config"].update(
        max_replicas=2, target_ongoing_requests=1, upscale_delay_s=0, look_back_period_s=11
    )
    return config


@pytest.fixture(scope="module")
def cluster():
    python = ROOT / os.environ.get("RAY_VENV", ".venv-ray") / "bin/python"
    port = free_port()
    # Not pytest's folder: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        config = json.dumps(serve_config(Path(folder), port))
        command = [python, "-m", "tests.cluster.local_cluster", config, folder]
        with (
            subprocess.Popen(
                command, cwd=ROOT, env=clean_environment(), stdin=subprocess.PIPE
            ) as process,
            httpx2.Client(
                base_url=f"http://127.0.0.1:{port}",
                headers={"authorization": f"Bearer {KEY}"},
                timeout=PATIENCE,
                trust_env=False,
            ) as http,
        ):
            cluster = Cluster(process, http)
            try:
                wait_until(cluster.is_up, "the first replica", 2 * PATIENCE)
                yield cluster
            finally:
                stop(cluster)


def stop(cluster):
    started = [psutil.Process(cluster.process.pid), *cluster.processes()]
    cluster.process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        cluster.process.wait(PATIENCE / 3)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
