"""A reply without end, whose model must make way for another and come back."""

import asyncio
import json
import re

from tests.soak.traffic import CHAT, ClearError, require

# The model picks the digits. A token that is lost or repeated, or a grammar that starts again,
# breaks the order of the letters.
_VERSE = "".join(f"{letter}[0-9]" for letter in "abcdefghijklmnopqrstuvwxyz")
_VERSE_LENGTH = 52


async def read_without_end(client, is_back):
    """Checks each verse, until `is_back` says that the reply has been paused and has resumed."""
    body = {
        "model": client.model,
        "messages": [{"role": "user", "content": "Count."}],
        "regex": f"({_VERSE})+",
        "context_shift": True,
        "ignore_eos": True,
        "stream": True,
    }
    text, verses, watcher = "", 0, None
    try:
        async with client.http.stream("POST", CHAT, json=body) as response:
            require(response.is_success, f"an endless reply got {response.status_code}")
            async for line in response.aiter_lines():
                chunk = json.loads(line[5:]) if line.startswith("data: {") else {"choices": []}
                if "error" in chunk:
                    raise ClearError(chunk)
                text += "".join(each["delta"].get("content") or "" for each in chunk["choices"])
                while len(text) >= _VERSE_LENGTH:
                    verse, text = text[:_VERSE_LENGTH], text[_VERSE_LENGTH:]
                    require(re.fullmatch(_VERSE, verse), f"an endless reply lost its way: {verse}")
                    watcher = watcher or asyncio.create_task(is_back())
                    verses += watcher.done()
                # More than can have been on its way since before the pause.
                if verses > 10:
                    return await watcher
    finally:
        if watcher:
            watcher.cancel()
    return require(False, "an endless reply ended")
