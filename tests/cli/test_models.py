import json
import re
import sys
from pathlib import Path

import pytest

from app.cli.main import main
from tests.fakes.checkpoints import write_llama
from tests.fakes.head_models import write_head_model
from tests.fakes.hub import mock_hub
from tests.fakes.tiny_models import write_projector, write_tiny_model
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


@pytest.mark.parametrize("command", ["pull", "plan"])
@pytest.mark.parametrize(
    ("config", "pipeline"),
    [
        ({"architectures": ["WhisperForConditionalGeneration"], "num_mel_bins": 80}, None),
        (None, "text-to-speech"),
    ],
)
def test_an_audio_model_is_refused_as_one(corral, remote, command, config, pipeline):
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"}
    remote.publish("acme/ears", files if config else {"voice.pth": b"x"}, pipeline=pipeline)
    status, _, err = corral(command, "acme/ears")
    assert status == 1 and "Corral serves no audio" in err and "PyTorch" not in err
    assert remote.sent.keys() <= {"config.json"}


def without_folders(record):
    return re.sub(r"\S+/(?=\S+\.gguf)", "", json.dumps(record))


def test_a_repository_is_planned_from_its_headers_as_its_download_is(corral, remote, tmp_path):
    folder = tmp_path / "published"
    write_tiny_model(folder / "Q8_0" / "m-Q8_0.gguf", width=128, tensors_per_part=12)
    write_head_model(folder / "m-Q4_K_M.gguf", holds=("model",), width=128)
    write_head_model(folder / "mtp-m-Q4_K_M.gguf", holds=("head",), width=128)
    write_projector(folder / "mmproj-m-F16.gguf", width=128)
    (folder / "m-F16-00001-of-00002.gguf").write_bytes(GGUF_HEADER)
    remote.publish("acme/m", folder)

    status, out, _ = corral("plan", "acme/m", "--json")
    plan = json.loads(out)
    listed = {each["id"]: each for each in plan["quantizations"]}
    assert status == 0 and not (tmp_path / "cache").exists()
    assert "lacks m-F16-00002" in listed.pop("acme/m:F16")["error"]
    assert [name for name, each in listed.items() if each["default"]] == ["acme/m:Q4_K_M"]
    assert plan["models"][0]["memory"] == listed["acme/m:Q4_K_M"]["memory"]
    assert len(remote.sent) == 5
    assert all(sent < 0.05 * (folder / name).stat().st_size for name, sent in remote.sent.items())
    assert "in acme/m@main/mtp-m-Q4_K_M.gguf drafts" in plan["models"][0]["reasons"]["drafts"]

    for name, previewed in listed.items():
        corral("pull", name)
        requests = remote.requests
        (real,) = json.loads(corral("plan", name, "--json")[1])["models"]
        assert remote.requests == requests
        extra = {"size": previewed["size"], "default": previewed["default"]}
        assert without_folders(previewed) == without_folders(real | extra)
    sides = sum(path.stat().st_size for path in folder.glob("m[mt]*"))
    parts = sum(path.stat().st_size for path in folder.glob("Q8_0/*"))
    assert listed["acme/m:Q8_0"]["size"] == parts + sides


def test_a_plan_lists_what_cannot_be_loaded_and_outlives_the_hub(
    corral, remote, tiny_model, monkeypatch
):
    remote.publish("acme/m", {"m-Q4_0.gguf": tiny_model.read_bytes(), "m-Q8_0.gguf": b"<html>"})
    status, out, err = corral("plan", "acme/m", "--context", "777")
    assert status == 0
    assert re.search(r"acme/m:Q8_0 +6 bytes +- +- +cannot be loaded\n", out)
    assert re.search(r"acme/m:Q4_0 +[\d.]+ kB +777 +[\d.]+ MiB +\S+ +default\n", out)
    assert "acme/m:Q8_0: acme/m@main/m-Q8_0.gguf is not a GGUF file" in err

    corral("pull", "acme/m")
    remote.repositories.clear()
    status, out, err = corral("plan", "acme/m")
    assert status == 0 and "trained on 2048" in out
    assert err.startswith("warning: only the cached copy is planned. acme/m was not found")
    monkeypatch.setenv("CORRAL_HUB__OFFLINE", "true")
    status, out, err = corral("plan", "acme/m")
    assert status == 0 and "trained on 2048" in out and "not in the cache" not in err


def test_a_plan_for_the_pool_downloads_no_weights(corral, remote, tiny_model):
    remote.publish("acme/m", {"m-Q8_0.gguf": tiny_model.read_bytes()})
    status, out, _ = corral("plan")
    assert status == 0 and "trained on 2048" in out
    assert remote.sent.total() < 0.05 * tiny_model.stat().st_size


def test_safetensors_are_sized_and_not_downloaded(corral, remote, tmp_path):
    write_llama(folder := tmp_path / "llama", shards=2)
    remote.publish("acme/l", folder, pipeline="text-to-speech")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    status, out, _ = corral("plan", "acme/l")
    assert status == 0 and f"has {size / 1000:.1f} kB of safetensors" in out
    assert "`corral pull acme/l`" in out and list(remote.sent) == ["config.json"]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("acme/gated", "is gated. Accept its terms"),
        ("acme/m", "does not send byte ranges.*`corral pull acme/m`"),
        ("acme/m:Q2_K", "has no Q2_K"),
    ],
)
def test_a_plan_that_the_hub_prevents_says_why(corral, remote, source, problem):
    remote.publish("acme/gated", {"m.gguf": GGUF_HEADER}, token="secret", gated=True)
    remote.honours_ranges = False
    status, out, err = corral("plan", source)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"error: .*{problem}.*\n", err)
