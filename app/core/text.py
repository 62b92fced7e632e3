"""Decodes bytes to text, for files and request bodies alike."""

import json


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    # The detection relies only on the first characters being ASCII or a mark.
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
