import pytest

from app.config.settings import HubSettings
from app.hub.pull import pull
from app.hub.store import Hub
from tests.fakes.hub import mock_hub


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("app.hub.remote._RETRY_DELAYS", (0, 0))
    with mock_hub() as hub:
        yield hub


@pytest.fixture
def settings(remote, tmp_path):
    return HubSettings(cache_dir=tmp_path / "mes modèles", endpoint=remote.url, token="unknown")


@pytest.fixture
def hub(settings):
    return Hub(settings)


@pytest.fixture
def get(settings):
    """Does the fetching child's work in this process, which saves a second a test."""

    def get(source, *, refresh=False, report=lambda _: None, **changes):
        changed = HubSettings(**settings.model_dump() | changes)
        return pull(source, changed, report, refresh=refresh)

    return get
