"""Log-probabilities from raw logits."""

import numpy as np

from app.core.events import Candidate, TokenLogprob
from app.engine.runner import Logits, Vocabulary
from app.engine.sampling.candidates import best_token

# JSON has no infinity; this is what OpenAI reports for an impossible token.
_FLOOR = -9999.0


def log_softmax(row: Logits) -> Logits:
    shifted: Logits = row - row[best_token(row)]
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def certainty(token: int, size: int) -> Logits:
    """The log-probabilities where there was no choice."""
    return np.where(np.arange(size) == token, 0, -np.inf).astype(np.float32)


def describe(logprobs: Logits, token: int, top: int, vocabulary: Vocabulary) -> TokenLogprob:
    def candidate(index: int) -> Candidate:
        logprob = float(logprobs[index])
        return Candidate(index, vocabulary.piece(index), logprob if logprob > _FLOOR else _FLOOR)

    top = min(top, len(logprobs))
    best = np.argpartition(logprobs, -top)[-top:].tolist() if top else []
    ranked = sorted(map(candidate, best), key=lambda each: -each.logprob)
    return TokenLogprob(candidate(token), ranked)
