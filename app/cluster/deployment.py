"""The Ray Serve application: `serve run app.cluster.deployment:build config=corral.toml`."""

from pathlib import Path

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from app.cluster.affinity import rank
from app.cluster.gateway import Gateway
from app.cluster.replica import Replica
from app.config.load import load_settings
from app.core.errors import ConfigError


class ModelRouter(RequestRouter):
    """Routes a request to a replica that already holds its model.

    Ray's own multiplexing would evict models by its own rule, so this asks each pool what it holds.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        model = ""
        if pending_request:
            model = pending_request.metadata.multiplexed_model_id
            # Otherwise Ray asks again without a pause while every replica is full.
            pending_request.routing_context.should_backoff = True
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        held = {name: each.routing_stats.get("models", ()) for name, each in replicas.items()}
        return [[replicas[name] for name in tier] for tier in rank(held, model)]


def build(args: dict[str, str]) -> serve.Application:
    """Build the application. Settings are read once, here, and are sent to every replica."""
    if unknown := args.keys() - {"config"}:
        raise ConfigError(f"Unknown argument {min(unknown)}. The only one is config=FILE.")
    settings = load_settings(Path(args["config"]) if "config" in args else None)
    drain = settings.server.drain_timeout
    # A Serve config file, such as docker/ray.yaml, can override any of these options.
    replicas = serve.deployment(
        Replica,
        name="replica",
        max_ongoing_requests=64,
        autoscaling_config={"min_replicas": 1, "max_replicas": 4, "target_ongoing_requests": 32},
        # A pool plans as if its machine's cores and memory were its own.
        max_replicas_per_node=1,
        graceful_shutdown_timeout_s=drain,
        request_router_config=RequestRouterConfig(
            request_router_class=ModelRouter, request_routing_stats_period_s=1
        ),
        logging_config={"enable_access_log": False},
    )
    gateway = serve.deployment(
        Gateway,
        name="gateway",
        max_ongoing_requests=settings.limits.queue_depth,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=drain,
        logging_config={"enable_access_log": False},
    )
    return gateway.bind(replicas.bind(settings), settings)
