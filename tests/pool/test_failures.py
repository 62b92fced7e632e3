from types import SimpleNamespace

from app.metrics.registry import Metrics
from app.pool.failures import Failures


def test_backoff_grows_until_it_is_a_loop_and_a_stable_run_resets_it(monkeypatch):
    now = 100
    monkeypatch.setattr("app.pool.failures.time", SimpleNamespace(monotonic=lambda: now))
    failures = Failures("a", Metrics(["a"]).add_model("a"))
    seen = [(failures.crashed("It died.", uptime=1), failures.delay) for _ in range(5)]
    assert seen == [(False, 0), (False, 1), (False, 2), (False, 4), (True, 60)]
    now = 161
    assert failures.delay == 0
    assert (failures.crashed("It died.", uptime=300), failures.delay) == (False, 0)
