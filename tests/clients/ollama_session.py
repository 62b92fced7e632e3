"""Points Ollama's command line at Corral. `test_ollama.py` runs this in a network namespace."""

import re
import subprocess
import sys
from pathlib import Path

from tests.e2e.server import serve


def main(program, model, home):
    (modelfile := Path(home, "Modelfile")).write_text(f"FROM {model}")
    with serve({"chat": {"source": model, "defaults": {"temperature": 0}}}) as server:

        def ollama(*arguments):
            done = subprocess.run(
                [program, *arguments],
                env={"HOME": home, "OLLAMA_HOST": server.url},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            return done.stderr if done.returncode else done.stdout

        for arguments, pattern in (
            (["list"], r"chat:latest +[0-9a-f]{12} +\d+ MB"),
            (["show", "chat"], r"(?s)architecture +llama.*context length +8192.*completion"),
            (["run", "chat", "What is the capital of France?"], "Paris"),
            (["ps"], r"chat:latest .*100% CPU +\d+ +Forever"),
            (["stop", "chat"], "^$"),
            (["ps"], r"UNTIL *\n$"),
            (["cp", "chat", "other"], "does not support 'copy'"),
            (["create", "other", "-f", modelfile], "`ollama create` needs them"),
            (["push", "chat"], "`ollama push`"),
            (["rm", "chat"], "never deleted"),
            (["run", "absent", "Hi"], "not from Ollama's library"),
        ):
            output = ollama(*arguments)
            assert re.search(pattern, output), (arguments, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
