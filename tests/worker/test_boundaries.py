import re

from app.core.prompt import Boundary, Image, Prompt, Text
from app.worker.prompts import token_boundaries

# The second and the fifth have a space that the text lacks, as SentencePiece's do.
PIECES = ["<s>", " caf\u00e9", " au", "</s>", " <", "/s>", "lait", "<img>", "", "", "<s>", "ok"]


class Vocabulary:
    control_tokens = {"<s>": 0, "</s>": 3}
    control_pattern = re.compile("</?s>")

    def piece(self, token):
        return PIECES[token].encode()


def test_boundaries_are_exact_after_control_tokens_whatever_the_tokenizer_added_before():
    segments = [
        Text("<s>caf\u00e9 au</s>"),
        Text("</s>", trusted=False),
        Text("lait"),
        Image(1, 1, b"rgb", "digest"),
        Text("<s>ok"),
    ]
    offsets = [0, 3, 9, 14, 25, 26, 27]
    prompt = Prompt(segments, boundaries=[Boundary(at, n) for n, at in enumerate(offsets)])
    found = token_boundaries(prompt, list(map(PIECES.index, PIECES)), Vocabulary())
    assert [each.offset for each in found] == [0, 1, 2, 4, 11, 11, 12]
    assert [each.message for each in found] == list(range(7))
