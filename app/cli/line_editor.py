"""Reads the messages of `corral chat`, with editing, history and pastes of several lines."""

import select
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_FENCE = '"""'


class LineEditor:
    """The history is kept in memory alone, so that no message is left on disk."""

    def __init__(self) -> None:
        keys = KeyBindings()
        keys.add("enter")(_on_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            "\n> ",
            multiline=True,
            prompt_continuation="… ",
            key_bindings=keys,
            enable_suspend=True,
            output=create_output(sys.stderr),
        )

    def read(self) -> str:
        """Raises `KeyboardInterrupt` for Ctrl+C, and `EOFError` for Ctrl+D."""
        text = self._session.prompt()
        if text.lstrip().startswith(_FENCE) and text.rstrip().endswith(_FENCE):
            text = text.strip().removeprefix(_FENCE).removesuffix(_FENCE)
        # Pasted code keeps the indentation of its first line.
        return text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()


def _on_enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    is_fenced = buffer.text.lstrip().startswith(_FENCE) and buffer.text.count(_FENCE) % 2
    # A terminal marks a paste only if it can, and only while the prompt is up. An unmarked one
    # shows by the keys that are already waiting behind its line breaks.
    waiting = [press for press in event.key_processor.input_queue if press.key != Keys.CPRResponse]
    if is_fenced or waiting or select.select([sys.stdin], [], [], 0)[0]:
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()
