"""When the MTP drafter asks its head for drafts."""

from app.engine.sequence import Sequence
from app.engine.speculation.mtp import MtpDrafter

# About what a draft must be worth where a second token adds a fifth to a step.
LEAST = 0.2


class Head:
    """Guesses that every token is 1."""

    def __init__(self):
        self.calls = []

    def draft(self, entries, count):
        self.calls.append([entry.slot for entry in entries])
        return [[1] * count for _ in entries]


def running(slot=0):
    sequence = Sequence([5, 5, 5], 10**6)
    sequence.slot, sequence.computed = slot, 2
    return sequence


def write(drafter, token, steps):
    """Runs a reply that consists of `token`, and takes up every proposal."""
    sequence = running()
    for _ in range(steps):
        proposal = drafter.propose(sequence, 100, LEAST)
        draft = proposal.draft(3) if proposal else []
        sequence.tokens += [token] * (1 + draft.count(token))
        sequence.computed = len(sequence.tokens) - 1


def test_a_head_that_is_never_right_is_seldom_run_and_is_trusted_again_once_it_is():
    head = Head()
    drafter = MtpDrafter(head)
    for _ in range(40):
        write(drafter, 2, 250)
    assert len(head.calls) < 0.03 * 40 * 250
    for _ in range(4):
        head.calls.clear()
        write(drafter, 1, 250)
    assert len(head.calls) == 250


def test_a_steps_sequences_share_the_heads_passes():
    head = Head()
    drafter = MtpDrafter(head)
    first, second, preempted, forced = map(running, range(4))
    drafter.propose(preempted, 100, 0)
    preempted.computed = 0
    forced.tokens.append(5)
    assert drafter.propose(forced, 100, 0) is None
    proposals = [drafter.propose(each, 100, 0) for each in (first, second)]
    assert [each.draft(2) for each in proposals] == [[1, 1], [1, 1]]
    assert head.calls == [[0, 1]]
