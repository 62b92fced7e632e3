"""The prompt of `corral chat`. Replies go to standard output, and the rest to standard error."""

import re
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

from app.cli.conversation import Conversation
from app.core.errors import CorralError

_HELP = """\
/model [NAME]       list the models, or switch to one
/system [TEXT]      set the system prompt, or remove it
/set [NAME [VALUE]] list the settings, set a request field, or unset it
/image FILE         attach an image to the next message
/reasoning          show or fold the reasoning
/clear              start a new chat
/exit               leave; so does Ctrl+D
Ctrl+C stops a reply, and Up recalls a message. A paste is one message.
To type several lines, press Alt+Enter, or put them between two \"\"\"."""
# A model could otherwise drive the terminal with escape sequences. Surrogates cannot be printed.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Terminal:
    """Reads messages and slash commands, and prints the replies."""

    def __init__(self, conversation: Conversation, *, show_reasoning: bool) -> None:
        self._conversation = conversation
        self._show_reasoning = show_reasoning
        self._notes = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def run(self) -> None:
        from app.cli.line_editor import LineEditor

        # A wrong address, key or name should fail now, and not after a message has been typed.
        if model := self._conversation.model:
            self._conversation.choose(model)
        else:
            self._conversation.models()
        self._note(f"Chatting with {model or 'the default model'}. /help lists the commands.")
        editor = LineEditor()
        while True:
            try:
                self._handle(editor.read())
            except KeyboardInterrupt:
                self._note("\nStopped. Ctrl+D leaves.")
            except CorralError as error:
                self._note(f"error: {error.message}", style="red")
            except EOFError:
                self._note("")
                return

    def ask(self, text: str) -> None:
        view = _ReplyView(self._notes, self._show_reasoning)
        with closing(view), closing(self._conversation.send(text)) as chunks:
            for chunk in chunks:
                view.add(chunk)
        self._note(view.summary())

    def _handle(self, line: str) -> None:
        if command := re.fullmatch(r"/([a-z?]+)(?:\s+(.*))?", line, re.DOTALL):
            self._note(self._run_command(command[1], command[2] or ""))
        elif line:
            self.ask(line)

    def _run_command(self, command: str, argument: str) -> str:
        conversation = self._conversation
        match command:
            case "model" if argument:
                conversation.choose(argument)
                return f"Chatting with {argument}."
            case "model":
                return "\n".join(conversation.models())
            case "system":
                conversation.system = argument
                return "System prompt set." if argument else "System prompt removed."
            case "set":
                if argument:
                    conversation.set(argument)
                pairs = [f"{name} = {value}" for name, value in conversation.settings.items()]
                return "\n".join(pairs) or "Using the model's defaults."
            case "image" if argument:
                # Terminals quote the path of a file that is dropped on them.
                conversation.attach(Path(argument.strip("'\"")))
                return "Attached to the next message."
            case "reasoning":
                self._show_reasoning = not self._show_reasoning
                return f"Reasoning is {'shown' if self._show_reasoning else 'folded'}."
            case "clear":
                conversation.clear()
                return "New chat."
            case "exit" | "quit" | "bye":
                raise EOFError
        return _HELP

    def _note(self, text: str, style: str = "dim") -> None:
        self._notes.print(_printable(text), style=style)


class _ReplyView:
    """Prints one reply as it streams, and gathers its timings for the summary."""

    def __init__(self, notes: Console, show_reasoning: bool) -> None:
        self._notes = notes
        self._show_reasoning = show_reasoning
        self._sent = monotonic()
        self._first_token: float | None = None
        self._thinking = False
        self._answering = False
        self._cut_off = False
        self._timings: dict[str, float] = {}
        # Rich would otherwise capture standard output while it spins.
        waiting = Spinner("dots", "Waiting for the model")
        self._spinner = Live(waiting, console=notes, transient=True, redirect_stdout=False)
        self._spinner.start()

    def add(self, chunk: dict[str, Any]) -> None:
        self._timings = chunk.get("timings", self._timings)
        for choice in chunk["choices"]:
            self._cut_off |= choice["finish_reason"] == "length"
            thought, text = (choice["delta"].get(key) for key in ("reasoning_content", "content"))
            if (thought or text) and self._first_token is None:
                self._first_token = monotonic() - self._sent
            if thought:
                self._think(thought)
            if text:
                self._answer(text)

    def close(self) -> None:
        self._end_thinking()
        self._spinner.stop()
        if self._answering:
            print(flush=True)

    def summary(self) -> str:
        timings = self._timings
        facts = [
            "cut off at the token limit" if self._cut_off else "",
            f"{timings['predicted_n']} tokens",
            f"{timings['predicted_per_second']:.1f} tokens/s",
            "" if self._first_token is None else f"first token in {self._first_token:.2f} s",
            f"prompt {timings['prompt_n'] + timings['cache_n']} ({timings['cache_n']} cached)",
        ]
        return " · ".join(filter(None, facts))

    def _think(self, text: str) -> None:
        if self._show_reasoning:
            self._spinner.stop()
            self._notes.print(_printable(text), style="dim italic", end="")
        elif not self._thinking:
            self._spinner.update(Spinner("dots", "Thinking"))
        self._thinking = True

    def _answer(self, text: str) -> None:
        self._end_thinking()
        self._spinner.stop()
        self._answering = True
        print(_printable(text), end="", flush=True)

    def _end_thinking(self) -> None:
        if self._thinking:
            self._thinking = False
            self._notes.print("\n" if self._show_reasoning else "(reasoning folded)", style="dim")


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)
