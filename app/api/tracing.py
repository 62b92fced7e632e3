"""Turns a request that has ended into OpenTelemetry spans. They hold no prompt or reply."""

import logging
import os
import time
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers
from starlette.types import Scope

from app import __version__
from app.core.caller import Caller
from app.core.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

logger = logging.getLogger(__name__)

_SWITCHES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER",
)  # fmt: skip
# GenAI's name for what a route does.
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"), "chat"),
    **dict.fromkeys(
        ("/v1/completions", "/completion", "/infill", "/api/generate"), "text_completion"
    ),
    **dict.fromkeys(
        ("/v1/embeddings", "/embedding", "/api/embed", "/api/embeddings"), "embeddings"
    ),
}


def start_tracing() -> "TracerProvider | None":
    """None unless the `OTEL_*` variables ask for spans, and then nothing is imported."""
    try:
        return _provider()
    except ValueError as error:
        raise ConfigError(f"An OTEL_* variable is wrong: {error}") from None


def _provider() -> "TracerProvider | None":
    env = os.environ.get
    names = (env("OTEL_TRACES_EXPORTER") or "otlp").lower().replace(" ", "").split(",")
    is_off = "none" in names or env("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_off or not any(map(env, _SWITCHES)):
        return None
    protocol = env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    installed = entry_points(group="opentelemetry_traces_exporter")
    names = [otlp if name == "otlp" else name for name in names]
    if missing := set(names) - installed.names:
        logger.warning(
            "No traces are sent, because the exporter %s is not installed. "
            "The extra corral[otel] has the one for OTLP over HTTP.",
            min(missing),
        )
        return None

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": "corral", "service.version": __version__})
    # It is not made the global provider, or FastAPI would add spans of its own.
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    for name in names:
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    return provider


def export(provider: "TracerProvider", scope: Scope, status: int) -> str:
    """Records a POST that has ended, and returns the id of its trace."""
    from opentelemetry import propagate, trace

    caller: Caller = scope["state"]["caller"]
    # A request that was refused before routing has only its path, which a client made up.
    record, route = caller.record, scope["route"].path if "route" in scope else ""
    usage, operation = record.usage, _OPERATIONS.get(route)
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "corral",
        "gen_ai.request.model": record.model,
        "gen_ai.response.model": record.model,
        "gen_ai.response.finish_reasons": record.finish_reason and [record.finish_reason],
        "gen_ai.response.time_to_first_chunk": record.first_token,
        "gen_ai.usage.input_tokens": usage and usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage and usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage and usage.generated_tokens,
        "http.request.method": "POST",
        "http.route": route or None,
        "http.response.status_code": status,
        "error.type": record.error,
        "corral.key": caller.name,
        "corral.batch": caller.batch,
        "corral.request_id": caller.request_id,
    }
    phases = {phase: round(1e9 * seconds) for phase, seconds in record.timeline.seconds().items()}
    at = time.time_ns() - sum(phases.values())
    tracer = provider.get_tracer("corral", __version__)
    span = tracer.start_span(
        (f"{operation} {record.model or ''}" if operation else f"POST {route}").strip(),
        propagate.extract(Headers(scope=scope)),
        trace.SpanKind.SERVER,
        {name: value for name, value in attributes.items() if value is not None},
        start_time=at,
    )
    # A request may enter a phase several times. Each phase's total is laid after the one before.
    for phase, nanoseconds in phases.items():
        child = tracer.start_span(phase, trace.set_span_in_context(span), start_time=at)
        child.end(at := at + nanoseconds)
    if record.error:
        span.set_status(trace.StatusCode.ERROR)
    span.end(at)
    return trace.format_trace_id(span.get_span_context().trace_id)
