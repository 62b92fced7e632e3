from app.core.events import Finished
from app.worker.preprocessor import Backlog, Submission
from tests.worker.harness import generate


def batch(tenant, first_id, size=2048):
    job = generate("hi", tenant=tenant)
    return Submission(tenant, dict.fromkeys(range(first_id, first_id + size), job))


def test_a_tenants_batches_wait_for_its_earlier_ones_and_for_nobody_elses():
    backlog = Backlog()
    loud = [batch("loud", 2048 * index) for index in range(5)]
    quiet = batch("quiet", 20_000)
    assert all(map(backlog.holds_back, [*loud, quiet]))
    assert not backlog.holds_back(batch("loud", 30_000, size=3))
    assert list(backlog.released()) == [*loud[:2], quiet]
    backlog.discard(loud[2])
    backlog.note_ended(list(map(Finished, loud[0].jobs)))
    assert list(backlog.released()) == [loud[3]]
