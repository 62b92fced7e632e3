import numpy as np
import pytest

from app.core.sampling import Sampling
from app.engine.output.processor import count_accepted
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import DraftResources
from app.engine.speculation.ngrams import PredictionDrafter
from tests.engine.rig import VOCABULARY, Rig, job

TEXT = list(range(100, 400))
# A line that a file has many times, between lines that differ.
LINE = [1, 2, 3, 4]
CODE = [token for start in range(100, 400, 10) for token in (*LINE, *range(start, start + 10))]


def passes_for(reply, predicted):
    """The passes that a reply takes, if every proposal is drafted whole."""
    drafter = PredictionDrafter(DraftResources(VOCABULARY))
    sequence = Sequence([9], 10_000, prediction=predicted)
    drafter.prepare([sequence])
    done, passes, draft = 0, 0, []
    while done < len(reply):
        right = 0
        while draft[right : right + 1] == reply[done + right : done + right + 1] != []:
            right += 1
        sequence.tokens += reply[done : done + right + 1]
        done, passes = done + right + 1, passes + 1
        proposal = drafter.propose(sequence, 127, 0)
        draft = proposal.draft(len(proposal.acceptance)) if proposal else []
    return passes


@pytest.mark.parametrize(
    ("reply", "predicted", "most"),
    [
        (TEXT, TEXT, 4),
        (CODE, CODE, 5),
        ([*range(500, 520), *TEXT], TEXT, 20 + 6),
        ([*TEXT[:100], 7, *TEXT[101:]], TEXT, 6),
        ([*CODE[:140], *CODE[210:]], CODE, 10),
        ([*CODE[:140], *range(500, 540), *CODE[140:]], CODE, 40 + 10),
        ([*TEXT, 7, 8], TEXT, 6),
    ],
    ids=["whole", "repeats", "after reasoning", "changed", "cut", "inserted", "runs past it"],
)
def test_a_prediction_is_followed_through_changes(reply, predicted, most):
    assert passes_for(reply, predicted) <= most


@pytest.mark.parametrize(
    ("predicted", "reply", "accepted"),
    [
        (TEXT, TEXT, 300),
        (TEXT, [*TEXT[:100], 7, *TEXT[101:200]], 199),
        (TEXT, TEXT[::-1], 0),
        ([5], [4, 5, 6], 1),
        (LINE * 50, LINE, 4),
        (TEXT, [], 0),
    ],
)
def test_accepted_tokens_are_those_that_the_reply_holds(predicted, reply, accepted):
    assert count_accepted(predicted, reply) == accepted


@pytest.mark.parametrize("drafts", [True, False])
def test_a_prediction_changes_the_passes_and_the_usage_but_not_the_reply(drafts):
    def run(prediction):
        rig = Rig(drafts=drafts)
        job_id = rig.run([5, 6, 7], job(60, sampling=Sampling(seed=3), prediction=prediction))
        return rig.text(job_id), rig.end(job_id).usage, len(rig.runner.batches)

    text, usage, passes = run("")
    assert usage.accepted_prediction_tokens == usage.rejected_prediction_tokens == 0
    same, usage, fewer = run(text)
    assert same == text
    assert fewer < passes / 3 if drafts else fewer == passes
    assert usage.accepted_prediction_tokens > 50 and usage.rejected_prediction_tokens < 5
    same, usage, _ = run("".join(np.random.default_rng(0).choice(list("abcdefgh"), 60)))
    assert same == text and usage.rejected_prediction_tokens > 20


def test_only_as_much_is_read_as_a_reply_could_hold():
    rig = Rig(context=50, drafts=True)
    usage = rig.end(rig.run([5], job(4, n=2, prediction="ab" * 10**6))).usage
    assert usage.accepted_prediction_tokens + usage.rejected_prediction_tokens == 2 * 50
