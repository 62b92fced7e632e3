import os
import sys

from app.cli.logs import LogWriter


def test_an_unread_pipe_costs_a_flood_its_lines_and_nobody_else_theirs(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "w", buffering=1) as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        writer = LogWriter(lambda lines: f"lost {lines}\n")
        for _ in range(2000):
            writer.write("x" * 999 + "\n", "loud")
        writer.write("kept\n", "quiet")
        lines = [reader.readline()]
        while not lines[-1].startswith("lost"):
            lines.append(reader.readline())
        writer.flush(60)
    *flood, kept, lost = lines
    assert (kept, lost) == ("kept\n", f"lost {2000 - len(flood)}\n")
