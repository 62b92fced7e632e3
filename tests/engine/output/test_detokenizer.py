from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from app.core.events import Piece
from app.engine.output.detokenizer import Detokenizer, StopStrings

ALPHABET = "ab 🦩é"


def assemble(chunks, stops=()):
    assembler = Detokenizer(StopStrings(tuple(stops)))
    pieces = []
    for chunk in chunks:
        pieces += assembler.add(chunk)
        if assembler.stop_string is not None:
            break
    return "".join(piece.text for piece in pieces + assembler.flush()), assembler.stop_string


def split(data, cuts):
    return [data[a:b] for a, b in pairwise([0, *sorted(cuts), len(data)])]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.text(ALPHABET, max_size=20),
    st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 60)),
)
def test_every_split_ends_before_the_first_stop_to_be_complete(text, stops, cuts):
    expected = (text, None)
    for end in range(len(text), 0, -1):
        if stop := max((each for each in stops if text[:end].endswith(each)), key=len, default=""):
            expected = (text[: end - len(stop)], stop)
    assert assemble(split(text.encode(), cuts), stops) == expected


@settings(derandomize=True, deadline=None)
@given(st.binary(max_size=20), st.sets(st.integers(0, 20)))
def test_invalid_bytes_are_replaced_however_they_are_split(data, cuts):
    assert assemble(split(data, cuts)) == (data.decode(errors="replace"), None)


def test_text_is_held_only_while_it_could_begin_a_stop():
    assembler = Detokenizer(StopStrings(("Fri Sat",)))
    assert assembler.add(b"Thu Fri") == [Piece("Thu ")]
    assert assembler.add(b" Sun") == [Piece("Fri"), Piece(" Sun")]


def test_a_special_token_survives_being_held():
    assembler = Detokenizer(StopStrings((">x",)))
    assert assembler.add(b"<think>", special=True) == []
    assert assembler.add(b"y") == [Piece("<think>", special=True), Piece("y")]
