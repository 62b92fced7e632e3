"""A Ray cluster on loopback. It runs in Ray's virtual environment, until its input ends.

Usage: python -m tests.cluster.local_cluster SERVE_CONFIG_AS_JSON FOLDER
"""

import json
import os
import sys
from pathlib import Path


def keep_to_loopback(folder):
    # Even with usage statistics off, Ray asks the clouds' metadata addresses which cloud it is
    # on, unless this file exists in the home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        # On Linux too, this binds to 127.0.0.1 and skips the search for an outward address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        PYTHONPATH=str(Path(__file__).parents[2]),
    )


def bind_replicas_to_loopback():
    """Runs first in each Ray worker. A replica opens a gRPC port on "[::]", with no setting."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )


def main(serve_config, folder):
    keep_to_loopback(Path(folder))
    # On a busy machine, Ray would starve its own actors and then replace them for being slow.
    os.environ.update(RAY_worker_niceness="0", RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="120")
    # Ray reads those variables when it is imported.
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = json.loads(serve_config)
    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        # Finding a TPU would send Ray to a metadata address too.
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=100 * 2**20,
        runtime_env={"worker_process_setup_hook": f"{__spec__.name}.bind_replicas_to_loopback"},
        _temp_dir=folder,
    )
    try:
        # What `serve run FILE` does.
        serve.start(http_options=config["http_options"])
        _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
        sys.stdin.read()
    finally:
        serve.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
