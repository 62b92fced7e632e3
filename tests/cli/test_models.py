import sys
from pathlib import Path

import pytest

from app.cli.main import main
from tests.fakes.hub import mock_hub
from tests.fakes.worker import GGUF_HEADER


@pytest.fixture
def remote():
    with mock_hub() as hub:
        hub.publish("acme/m", {"m-Q8_0.gguf": GGUF_HEADER.ljust(4000)})
        yield hub


@pytest.fixture
def corral(remote, tmp_path, monkeypatch, capsys):
    """Runs a command with a config that names one model, and returns (status, stdout, stderr)."""
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    config = tmp_path / "corral.toml"

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["corral", *arguments, "--config", str(config)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    config.write_text(
        f'[hub]\nendpoint = "{remote.url}"\ncache_dir = "cache"\ntoken = "unused"\n'
        '[models.chat]\nsource = "acme/m:q8_0"\n'
    )
    return run


def test_pull_list_and_remove(corral, remote, tmp_path):
    status, out, err = corral("pull")
    assert status == 0
    assert out.startswith(str(tmp_path / "cache"))
    assert out.endswith("m-Q8_0.gguf\n")
    assert "100%" in err

    remote.repositories.clear()
    status, again, err = corral("pull", "chat")
    assert (status, again) == (0, out)
    assert err.startswith("warning: kept the cached copy. acme/m was not found")

    header, row = corral("list", "--paths")[1].splitlines()
    assert header.split() == ["SOURCE", "SIZE", "STATE", "COMMIT", "FILE"]
    assert row.split()[:4] == ["acme/m:Q8_0", "4.0", "kB", "ready"]
    assert row.endswith(out.strip())

    status, _, err = corral("rm", "acme/n")
    assert status == 1
    assert "acme/n is not in the cache. The choices are acme/m:Q8_0." in err
    assert corral("rm", "chat")[:2] == (0, "Removed acme/m:Q8_0\n")
    assert "No models in" in corral("list")[2]


def test_an_unfinished_download_is_listed_and_can_be_removed(corral, tmp_path):
    partial = tmp_path / "cache/models/acme--m/0123/m-Q4_0.gguf.partial"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(bytes(1500))
    assert corral("list")[1].splitlines()[1].split()[:4] == ["acme/m", "1.5", "kB", "unfinished"]
    assert corral("rm", "acme/m")[0] == 0
    assert not partial.exists()


def test_a_misspelt_model_gives_one_line(corral):
    status, out, err = corral("pull", "acme/n")
    assert (status, out) == (1, "")
    assert err.startswith("error: acme/n was not found")
    assert err.count("\n") == 1


def test_a_pull_fails_if_it_leaves_an_update_out_or_a_file_damaged(corral, remote):
    path = Path(corral("pull")[1].strip())
    remote.publish("acme/m", {"m-Q8_0.gguf": b"<html>"})
    status, _, err = corral("pull")
    assert status == 1
    assert "so the cached copy is kept" in err
    assert " ready " in corral("list")[1]

    path.write_bytes(bytes(4000))
    assert " damaged " in corral("list")[1]
    remote.repositories.clear()
    status, _, err = corral("pull")
    assert status == 1
    assert "cannot be read as a GGUF" in err
