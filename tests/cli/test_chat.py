import os
import pty
import select
import signal
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from app.cli.main import app
from app.core.errors import CorralError
from tests.e2e.server import CORRAL, ROOT, clean_environment, wait_until
from tests.fakes.agent import MARKUP, png, serve_agent


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"api_keys": ["secret"]}
    with serve_agent(tmp_path_factory.mktemp("chat"), key="secret", server=settings) as server:
        yield server


@pytest.fixture
def pipe(server):
    def pipe(text, *arguments):
        command = ["chat", "--url", server.url, "--api-key", server.key, *map(str, arguments)]
        return CliRunner().invoke(app, command, input=text, catch_exceptions=False)

    return pipe


def test_piped_input_gives_only_the_answer_on_standard_output(server, pipe, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    options = ["--system", "Be brief.", "--set", "top_k=7", "--image", tmp_path / "a.png"]
    result = pipe("Ponder\nthis\n", "agent", *options)
    assert result.stdout == "Four.\n"
    assert "reasoning folded" in result.stderr
    assert "6 tokens" in result.stderr
    assert server.last_job().sampling.top_k == 7
    assert all(text in server.last_prompt() for text in ("Be brief.", "[image]", "Ponder\nthis"))


def test_reasoning_can_be_shown(pipe):
    assert "Two and two." in pipe("Ponder", "--reasoning").stderr


def test_a_reply_cannot_drive_the_terminal(pipe):
    assert pipe("Attack").stdout.startswith(f"{MARKUP}[2J\u2028")


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("Hi", ["absent"], "absent"),
        ("Hi", ["--api-key", "wrong"], "--api-key"),
        ("Hi", ["--set", "top_p=7"], "top_p"),
        ("Hi", ["--set", "stream=false"], "cannot be set"),
        ("Hi", ["--image", "absent.png"], "Cannot read the image"),
        ("Hi", ["--image", "~absent.png"], "Cannot read the image"),
        ("Hi", ["--set", "seed=1e999"], "too large"),
        ("Hi", ["--system", "caf\udce9"], "not UTF-8"),
        ("Break", [], "The step failed"),
        ("", [], "input is empty"),
        (b"caf\xe9 noir", [], "not text"),
    ],
)
def test_a_failure_is_one_clear_error(pipe, text, arguments, words):
    with pytest.raises(CorralError, match=words):
        pipe(text, *arguments)


def test_with_no_server_it_says_how_to_start_one(pipe):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(CorralError, match="Start `corral serve`"):
            pipe("Hi", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}")


class Screen:
    def __init__(self, terminal):
        self._terminal = terminal
        self._unread = b""

    def expect(self, text):
        def seen():
            while select.select([self._terminal], [], [], 0)[0]:
                self._unread += os.read(self._terminal, 4096)
            return text.encode() in self._unread

        wait_until(seen, text)
        self._unread = self._unread.partition(text.encode())[2]

    def enter(self, line, answer):
        """Types at the next prompt, which begins by asking the terminal to mark pastes."""
        self.expect("\x1b[?2004h")
        os.write(self._terminal, f"{line}\r".encode())
        self.expect(answer)


def test_a_session_at_the_prompt(server):
    ours, theirs = pty.openpty()
    command = [*CORRAL, "chat", "--url", server.url, "--api-key", server.key]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(
        command, cwd=ROOT, env=clean_environment({"TERM": "xterm"}), **streams
    )
    try:
        screen = Screen(ours)
        screen.enter("/model", "agent")
        screen.enter("/model absent", "error:")
        screen.enter("/set seed 5", "seed = 5")
        screen.enter("\x1b[200~  A marked\r\rpaste\r\x1b[201~", "3 tokens")
        assert server.last_prompt().count("user\n  A marked\n\npaste<|im_end|>") == 1
        # The Up key recalls it whole, and Ctrl+W takes its last word back.
        screen.enter("/set seed 5", "seed = 5")
        screen.enter("\x1b[A\x1b[A\x17copy", "3 tokens")
        assert "user\n  A marked\n\ncopy<|im_end|>" in server.last_prompt()
        # A line ends with the editor's first read, of 1,024 bytes. Linux would deliver more than
        # 2,048 in parts, and a line break with nothing behind it yet is an Enter.
        bare = "A bare\npaste it\n" * 100 + "ends"
        screen.enter(bare, "3 tokens")
        assert f"user\n{bare}<|im_end|>" in server.last_prompt()
        screen.enter('"""One', "…")
        os.write(ours, b'Two"""\r')
        screen.expect("3 tokens")

        screen.enter("Stall", "So far")
        assert "One\nTwo<|im_end|>\n<|im_start|>assistant\nHello there." in server.last_prompt()
        process.send_signal(signal.SIGINT)
        server.wait_until(lambda: server.model("agent")["running"] == 0)

        screen.enter("/clear", "New chat.")
        screen.enter("Hi", "3 tokens")
        assert "One" not in server.last_prompt()
        assert server.last_job().sampling.seed == 5
        screen.enter("/exit", "\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
