"""Which settings can change while the server runs."""

from app.config.settings import Settings

# Every model and every limit can change too. A key that is not listed needs a restart.
LIVE_KEYS = {
    "server": {
        "api_key", "api_keys", "api_keys_file", "admin_key", "metrics_key", "public_metrics",
        "share_cache_between_keys", "image_hosts", "heartbeat", "key_limits", "allow_anonymous",
    },
    "pool": {"max_models", "default_model", "accept_any_name", "idle_timeout", "swap_linger"},
    "hub": set(),
}  # fmt: skip


def without_restart(running: Settings, wanted: Settings) -> tuple[Settings, list[str]]:
    """As much of `wanted` as a running server can adopt, and the names of the keys it cannot."""
    sections, names = {}, []
    for name, live in LIVE_KEYS.items():
        old, new = getattr(running, name), getattr(wanted, name)
        kept = {key: value for key, value in old if key not in live and value != getattr(new, key)}
        sections[name] = new.model_copy(update=kept)
        names += [f"{name}.{key}" for key in kept]
    return wanted.model_copy(update=sections), names
