"""Draws requests: conversations that grow, are edited and repeated, and share their starts."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from app.core.jobs import Generate
from app.core.prompt import Boundary, Image, Prompt, Tokens
from app.core.sampling import Grammar, Sampling, Stopping

# ASCII, so that a reply's text gives its tokens back.
_TOKENS = range(32, 127)
_ONLY_ASCII = {token: -100.0 for token in range(288) if token not in _TOKENS}
# A poisoned model computes NaN from this token on. Only a prompt or a draft can hold it.
POISON = 200
_GRAMMAR = Grammar('start: (/[a-z]{1,6}/ " and some text that is forced; ")+', "grammar")
_LONGEST_REPLY = 160
# With its markers, which these vocabularies spell out.
_IMAGE_TOKENS = 94


@dataclass
class Asked:
    """A request. Its `items` are token ids and images."""

    items: list
    boundaries: list
    job: Generate
    # The tokens of each choice, as its deltas have given them.
    replies: dict = field(default_factory=dict)


class Traffic:
    def __init__(self, random, spec, is_poisoned):
        self._random, self._spec, self._is_poisoned = random, spec, is_poisoned
        self._room = spec.options.context - _LONGEST_REPLY - 1
        self._systems = [self._text(self._room // 2) for _ in range(2)]
        self._asked = []

    def draw(self):
        random = self._random
        earlier = random.choice(self._asked[-5:]) if self._asked else None
        kind = random.choice(["new", "shared", "shared", "turn", "turn", "edit", "repeat"])
        if kind in ("new", "shared") or not earlier:
            items, boundaries = list(random.choice(self._systems)) * (kind != "new"), []
            items = self._add_messages(items, boundaries)
            earlier = None
        elif kind == "repeat":
            items, boundaries = earlier.items, earlier.boundaries
        else:
            items = earlier.items + earlier.replies.get(0, [])
            if kind == "edit" or _size(items) > self._room - 50:
                back = random.choice([5, 50, len(items)])
                items = items[: min(self._room - 200, len(items) - random.randint(1, back))]
            boundaries = [each for each in earlier.boundaries if each.offset < len(items)]
            items = self._add_messages(items, boundaries)
        if self._is_poisoned and random.random() < 0.2:
            # Nothing continues it.
            at = random.choice([n for n, each in enumerate(items) if isinstance(each, int)])
            items = [*items[:at], POISON, *items[at + 1 :]]
            return Asked(items, boundaries, self._job(items, earlier))
        job = earlier.job if kind == "repeat" and earlier else self._job(items, earlier)
        self._asked.append(Asked(items, boundaries, job))
        return self._asked[-1]

    def predict(self, asked, after, random):
        """Work ahead that drops a part of this request, and the request that then uses it."""
        items = asked.items + asked.replies.get(0, [])
        cut = random.choice([0, *(each.offset for each in asked.boundaries)][-3:])
        kept = next(n for n in range(len(items) + 1) if _size(items[:n]) >= cut)
        items = items[:kept] + items[kept + random.randint(1, 40) :]
        while _size(items) > self._room - 20:
            items.pop()
        items += random.choices(_TOKENS, k=10)
        boundaries = [each for each in asked.boundaries if each.offset <= min(cut, _size(items))]
        boundaries.append(Boundary(_size(items)))
        job = replace(
            asked.job, n=1, grammar=None, logprobs=None, score_from=None, prompt=_prompt(items)
        )
        ahead = replace(job, ahead_of=after, background=True, stopping=Stopping(max_tokens=1))
        asked_next = items + random.choices(_TOKENS, k=random.randint(1, 10))
        following = replace(job, prompt=_prompt(asked_next), stopping=Stopping(max_tokens=8))
        return Asked(items, boundaries, ahead), Asked(asked_next, boundaries[:-1], following)

    def _text(self, most):
        length = self._random.randint(1, max(1, most))
        return self._random.choices(_TOKENS, k=length)

    def _add_messages(self, items, boundaries):
        random = self._random
        for _ in range(random.choice([1, 1, 2, 4])):
            if (room := self._room - _size(items)) < 1:
                break
            boundaries.append(Boundary(_size(items), len(boundaries), random.random() < 0.3))
            if self._spec.files.projector and room > _IMAGE_TOKENS and random.random() < 0.3:
                shade = random.randrange(3)
                items = [*items, Image(8, 8, bytes([100 * shade]) * 192, str(shade))]
                room -= _IMAGE_TOKENS
            items = items + self._text(min(room, random.choice([8, 100, room // 2, room])))
        return items

    def _job(self, items, earlier):
        random = self._random
        bias = dict(_ONLY_ASCII)
        if random.random() < 0.3:
            # A reply of few different tokens is one that drafts get right.
            bias |= dict.fromkeys(random.sample(_TOKENS, random.choice([1, 2])), 30.0)
        is_scored = random.random() < 0.15 and _size(items) == len(items)
        adapter = "x" if self._spec.adapters and random.random() < 0.4 else None
        # Partly right, if an earlier reply had the same start or the same favourite tokens.
        predicted = bytes(earlier.replies.get(0, [])).decode() if earlier else ""
        return Generate(
            prompt=_prompt(items),
            prediction=predicted,
            n=random.choice([1, 1, 1, 1, 3]),
            sampling=self._sampling(bias),
            stopping=Stopping(max_tokens=random.choice([1, 8, 30, 30, _LONGEST_REPLY])),
            grammar=_GRAMMAR if random.random() < 0.15 else None,
            logprobs=0 if is_scored else None,
            score_from=max(0, len(items) - random.randrange(300)) if is_scored else None,
            adapter=earlier.job.adapter if earlier else adapter,
            tenant=(owner := random.choice("pPq")).lower(),
            background=owner.isupper(),
        )

    def _sampling(self, bias):
        random = self._random
        fields = {"temperature": random.choice([0, 0, 1])}
        if self._spec.options.device_sampling and random.random() < 0.6:
            # About 40 tokens of a shortlist are not banned, so it often cannot give the top 40.
            fields = {"temperature": 2, "top_k": random.choice([5, 20, 40]), "top_p": 0.9}
            fields["presence_penalty"] = random.choice([0, 0, 2, -1])
        return Sampling(**fields, seed=1, logit_bias=bias)


def _prompt(items):
    segments = [each if isinstance(each, Image) else Tokens([each]) for each in items]
    return Prompt(segments, add_special=False)


def _size(items):
    return sum(_IMAGE_TOKENS if isinstance(each, Image) else 1 for each in items)
