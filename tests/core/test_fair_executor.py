import threading
import weakref
from concurrent.futures import wait

from app.core.fairness import FairExecutor


def test_a_tenant_gets_a_thread_while_another_holds_all_that_it_may():
    executor, gate = FairExecutor("test", shared=2, most=3), threading.Event()
    flood = [executor.submit("loud", gate.wait) for _ in range(20)]
    try:
        assert executor.submit("quiet", lambda: 7).result(60) == 7
        assert sum(future.running() for future in flood) == 2
    finally:
        gate.set()
    assert not wait(flood, 60).not_done


def test_tenants_take_turns_and_a_cancelled_call_is_dropped_at_once():
    executor, gate, order = FairExecutor("test", shared=1, most=1), threading.Event(), []
    executor.submit("a", gate.wait)
    calls = [executor.submit(name[0], lambda n=name: order.append(n)) for name in ("a1", "a2", "b")]

    def unwanted():
        order.append("unwanted")

    reference = weakref.ref(unwanted)
    executor.submit("c", unwanted).cancel()
    del unwanted
    is_freed = reference() is None
    gate.set()
    wait(calls, 60)
    assert (order, is_freed) == (["a1", "b", "a2"], True)
