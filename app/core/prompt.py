"""A prompt on its way to the tokenizer, and what is remembered of it afterwards."""

from msgspec import Struct

# More than any projector looks at. It bounds what a request can hold and send to a worker.
MAX_IMAGE_SIDE = 4096


class Text(Struct, frozen=True, tag=True):
    """Prompt text. Neighbours are tokenised as one, so splitting never changes the tokens."""

    text: str
    # Control tokens are recognised only in trusted text: a template's, or a raw prompt's.
    trusted: bool = True


class Tokens(Struct, frozen=True, tag=True):
    """Token ids that go into the prompt as they are."""

    ids: list[int]


class Image(Struct, frozen=True, tag=True):
    """A decoded image, with three bytes for each pixel."""

    width: int
    height: int
    rgb: bytes
    # Hex digest of the pixels and size; it stands for the image in every cache.
    digest: str


class Snippet(Struct, frozen=True):
    """A piece of a source file, which an editor sends as context for a gap."""

    filename: str
    text: str


Segment = Text | Tokens | Image


class Boundary(Struct, frozen=True, array_like=True):
    """The start of a message in a prompt. A prompt's last boundary is the end of its messages."""

    # In a `Prompt` it counts the characters of the text segments, and in the engine tokens.
    offset: int
    # The index in the client's list. None is the tools, or text from outside that list.
    message: int | None = None
    # Later prompts are likely to part from this one here.
    is_anchor: bool = False
    # It follows the instructions, in a conversation that has had no reply yet.
    is_first_turn: bool = False


class Prompt(Struct, frozen=True):
    """All that the model is given for one job, in order."""

    segments: list[Segment]
    # Add the BOS and EOS that the vocabulary asks for, unless they are already there.
    add_special: bool = True
    # Fill in the middle: the segments come before the gap and this text after it.
    suffix: str | None = None
    # The request field to name in an error about this prompt.
    param: str = "prompt"
    boundaries: list[Boundary] = []
    # Set by editors, even if empty. Their prompts are cut to fit, rather than refused.
    snippets: list[Snippet] | None = None


class PromptRecord(Struct, frozen=True, array_like=True):
    """What is remembered of a prompt, to explain a later cache miss: hashes, and never text.

    Each hash depends on the API key, so no other key can match it.
    """

    # 64-bit hashes of prefixes and of sampled passages.
    hashes: bytes
    # The hash of the prefix that ends with the last message.
    end: int
