import pytest

from app.core.errors import InvalidRequestError
from app.core.events import Candidate, TokenLogprob
from app.core.replies import TextDelta
from app.service.collect import collect


async def test_a_reply_that_outgrows_memory_is_refused_and_its_work_stopped():
    candidate = Candidate(0, b"a", -1.0)
    scored = [TokenLogprob(candidate, [candidate] * 99)] * 1000
    sent = 0

    async def events():
        nonlocal sent
        while sent < 100:
            sent += 1
            yield TextDelta(0, "a", scored)

    source = events()
    with pytest.raises(InvalidRequestError, match="log-probabilities"):
        await collect(source)
    assert (sent, source.ag_frame) == (21, None)
