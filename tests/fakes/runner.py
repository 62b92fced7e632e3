"""A runner whose next token is a hash of all that a slot holds, so any mix-up changes the text."""

import itertools
import pickle
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from app.engine.runner import UNPOSITIONED, Capacity, NoRoomError, Shortlists

LETTERS = b"abcdefgh"
END = len(LETTERS)
WINDOW = 4


class FakeVocabulary:
    size = END + 1
    end_ids = special_ids = frozenset([END])
    suppressed_ids = ()
    newline_id = None
    # For llguidance.
    eos_token_id = END
    bos_token_id = None
    tokens = [*(bytes([letter]) for letter in LETTERS), b"\xff<end>"]

    def __init__(self):
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data):
        return [LETTERS.index(byte) for byte in data if byte in LETTERS]

    def piece(self, token):
        return LETTERS[token : token + 1]

    def encode_fragment(self, text):
        return self(text.encode())

    def grammar_tokenizer(self):
        return self._tokenizer


@dataclass
class FakeImage:
    ids: list


def fake_image(identity):
    return FakeImage([-2 - identity] * 2 + [UNPOSITIONED] * 3)


def logits_after(tokens, adapter=None):
    """Mostly the alphabet in a loop, so that drafts are often right and sometimes wrong."""
    digest = zlib.crc32(repr((adapter, tokens)).encode())
    row = np.random.default_rng(digest).random(END + 1, dtype=np.float32)
    row[END] -= 0.3
    if digest % 5:
        row[(tokens[-1] + 1) % 4] += 2
    return row


def shortlists_of(logits, width):
    """As from a device: in no order, and with no rule for ties."""
    ids = np.argpartition(logits, -width)[:, -width:]
    return Shortlists(ids.astype(np.int32), logits.sum(axis=1))


class FakeShortlister:
    """Its lists are so short that bans and penalties often use them up."""

    def __init__(self, runner, width=6):
        self.is_wanted, self.collected = False, 0
        self._runner, self._width = runner, width

    def collect(self, rows):
        if not self.is_wanted:
            return None
        assert rows == len(self._runner.logits)
        self.collected += 1
        return shortlists_of(self._runner.logits, self._width)


class FakeRunner:
    """It asserts the rules whose breach aborts llama.cpp or silently corrupts its output."""

    def __init__(self, memory="attention", *, cells=256, slots=8, batch_tokens=32, outputs=32):
        self.capacity = Capacity(cells, slots, batch_tokens, outputs, memory)
        # Each cell is (identity, token).
        self.slots = [[] for _ in range(slots)]
        self.batches = []
        self.adapter = None
        self.launched = self.logits = None
        # Once this id has been computed or restored, every row is NaN until the cells are cleared.
        self.poison, self._is_poisoned = None, False
        self.refusals = iter(())
        self.partial_refusals = iter(())
        # The only position to which each slot that was given a checkpoint may be cut, besides 0.
        self._resumes_at = {}
        self._identities = itertools.count()

    @property
    def used_cells(self):
        return len({cell for cells in self.slots for cell in cells})

    @property
    def tokens_run(self):
        return sum(len(tokens) for batch in self.batches for tokens in batch)

    def launch(self, entries):
        assert 0 < sum(len(entry.tokens) for entry in entries) <= self.capacity.batch_tokens
        assert sum(entry.outputs for entry in entries) <= self.capacity.outputs
        assert len({entry.slot for entry in entries}) == len(entries)
        assert self.capacity.takes_ragged or len({len(entry.tokens) for entry in entries}) == 1
        if next(self.refusals, False):
            raise NoRoomError
        self.batches.append([list(entry.tokens) for entry in entries])
        rows = []
        for entry in entries:
            assert min(entry.tokens) >= 0
            assert entry.outputs <= len(entry.tokens)
            held = self._append(entry.slot, entry.position, entry.tokens)
            ends = range(len(held) - entry.outputs + 1, len(held) + 1)
            rows += [logits_after(held[:end], self.adapter) for end in ends]
        self.launched = np.array(rows, np.float32).reshape(-1, END + 1)

    def launch_media(self, slot, position, media):
        self._append(slot, position, media.ids)
        self.launched = np.empty((0, END + 1), np.float32)

    def collect(self):
        logits, self.launched = self.launched, None
        assert logits is not None
        self.logits = logits * np.nan if self._is_poisoned else logits
        return self.logits

    def use_adapter(self, name):
        self.adapter = name

    def can_rewind(self, slot, position):
        if self.capacity.memory == "sliding_window":
            return self._end(slot) - position <= WINDOW
        return self.capacity.memory == "attention"

    def share(self, source, target, position):
        assert not self.slots[target]
        self.slots[target] = self._before(source, position)

    def rewind(self, slot, position):
        restored = self._resumes_at.pop(slot, None)
        assert restored is None or position in (0, restored)
        self.slots[slot] = self._before(slot, position, is_restored=restored is not None)

    def clear(self):
        assert self.launched is None and not any(self.slots)
        self._is_poisoned = False

    def save(self, slot):
        return memoryview(pickle.dumps([token for _, token in self.slots[slot]]))

    def restore(self, slot, state):
        self._append(slot, 0, pickle.loads(state))
        return True

    def state_size(self, slot):
        return len(self.save(slot))

    def save_partial(self, slot):
        return memoryview(struct.pack("II", self._end(slot), self._digest(self.slots[slot])))

    def restore_partial(self, slot, state):
        assert self.is_checkpoint_of(slot, state)
        is_refused = next(self.partial_refusals, False)
        self._resumes_at[slot] = 0 if is_refused else struct.unpack("II", state)[0]
        return not is_refused

    def is_checkpoint_of(self, slot, state):
        position, digest = struct.unpack("II", state)
        if position > self._end(slot):
            return False
        return digest == self._digest(self._before(slot, position, is_restored=True))

    def _digest(self, cells):
        return zlib.crc32(repr([token for _, token in cells]).encode())

    def _end(self, slot):
        return sum(token != UNPOSITIONED for _, token in self.slots[slot])

    def _append(self, slot, position, tokens):
        assert self.launched is None, "a pass is in flight"
        assert position == self._end(slot)
        assert slot not in self._resumes_at
        self.slots[slot] += [(next(self._identities), token) for token in tokens]
        self._is_poisoned |= self.poison in tokens
        assert self.used_cells <= self.capacity.cells
        return [token for _, token in self.slots[slot]]

    def _before(self, slot, position, is_restored=False):
        assert self.launched is None, "a pass is in flight"
        assert is_restored or position in (0, self._end(slot)) or self.can_rewind(slot, position)
        cells = self.slots[slot]
        positioned = [index for index, (_, token) in enumerate(cells) if token != UNPOSITIONED]
        return cells[: [*positioned, len(cells)][position]]
