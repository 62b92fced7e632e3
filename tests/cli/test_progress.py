import threading

from app.cli.progress import ProgressBars, ProgressHub
from app.config.settings import HubSettings
from app.hub.messages import Converting, DownloadProgress
from app.hub.store import Hub


def test_outside_a_terminal_each_tenth_is_a_line(monkeypatch):
    def download(self, source, *, report):
        for done in (0, 1, 2, 50, 51, 100):
            report(DownloadProgress(done * 10**6, 10**8))
        report(Converting())

    monkeypatch.setattr(Hub, "fetch", download)
    lines, seen = [], []
    hub = ProgressHub(HubSettings(), lines.append, bars=False)
    hub.fetch("a/b", report=seen.append)
    assert len(seen) == 7
    assert lines == [
        *(f"Downloading a/b: {percent}% of 100 MB" for percent in (0, 50, 100)),
        "Converting a/b to GGUF",
    ]


def test_a_terminal_gets_bars_that_stop_with_the_last_download(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    before = set(threading.enumerate())
    bars = ProgressBars()
    with bars("a/first") as first, bars("a/second") as second, bars("a/cached"):
        first(1_000_000, 4_000_000)
        second(0, 100)
        refreshers = set(threading.enumerate()) - before
    shown = capsys.readouterr().err
    assert ("a/first" in shown, "1.0/4.0 MB" in shown, "a/cached" in shown) == (True, True, False)
    [refresher] = refreshers
    refresher.join(60)
    assert not refresher.is_alive()
