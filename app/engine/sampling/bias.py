"""What a request adds to the logits, and the tokens that it rules out."""

import numpy as np

from app.core.sampling import Sampling, Stopping
from app.engine.runner import Logits
from app.engine.sampling.candidates import Ids
from app.engine.vocabulary import Vocabulary

_BANNING_BIAS = -100


class LogitBias:
    """`logit_bias`, and the bans that follow from it, `ignore_eos` and `min_tokens`."""

    def __init__(self, sampling: Sampling, stopping: Stopping, vocabulary: Vocabulary) -> None:
        biases = {token: b for token, b in sampling.logit_bias.items() if b > _BANNING_BIAS}
        self._biased = np.array(list(biases), np.int64)
        self._biases = np.array(list(biases.values()), np.float32)
        self.only_lowers = not (self._biases > 0).any()
        banned = {*vocabulary.suppressed_ids, *(sampling.logit_bias.keys() - biases.keys())}
        if stopping.ignore_eos:
            banned |= vocabulary.end_ids
        self._min_tokens = stopping.min_tokens
        self._banned = np.fromiter(banned, np.int64)
        early = {*banned, *vocabulary.end_ids, *stopping.token_ids}
        self._banned_early = np.fromiter(early, np.int64)

    def add(self, row: Logits) -> None:
        if len(self._biased):
            row[self._biased] += self._biases

    def banned(self, generated: int) -> Ids:
        return self._banned_early if generated < self._min_tokens else self._banned


def ban(row: Logits, tokens: Ids, *, is_masked: bool) -> None:
    """Rule tokens out, unless nothing else is left: a grammar outranks a ban."""
    if is_masked or len(tokens) == len(row):
        before = row[tokens]
        row[tokens] = -np.inf
        if row.max() == -np.inf:
            row[tokens] = before
    else:
        row[tokens] = -np.inf
