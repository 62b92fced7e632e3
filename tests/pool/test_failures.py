from app.pool.failures import Backoff


def test_backoff_grows_until_it_is_a_loop_and_a_stable_run_resets_it():
    backoff = Backoff()
    seen = []
    for _ in range(5):
        backoff.record(now=100, uptime=1)
        seen.append((backoff.remaining(100), backoff.looping))
    assert seen == [(0, False), (1, False), (2, False), (4, False), (60, True)]
    assert backoff.remaining(161) == 0
    backoff.record(now=500, uptime=300)
    assert (backoff.remaining(500), backoff.looping) == (0, False)
