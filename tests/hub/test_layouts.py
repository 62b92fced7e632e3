"""The layouts that well-known publishers use, on the Hub and on disk."""

import json
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from app.config.model import ModelSettings
from app.core.errors import SourceError
from app.hub.configs import read_defaults
from app.hub.messages import Waiting
from app.hub.sources import expand
from app.pool.sources import fetch_sources
from tests.fakes.checkpoints import write_bert


def split(name):
    return [f"{name}-0000{part}-of-00002.gguf" for part in (1, 2)]


LAYOUTS = {
    "drafter": ["Eye-UD-Q4_K_XL.gguf", "eye-DFlash-BF16.gguf", "Eye-BF16-imatrix.gguf"],
    "head": ["X-Q8_0.gguf", "mtp-X-Q8_0.gguf", "mmproj-F16.gguf", "imatrix-Q8_0.gguf"],
    "experts": ["X-MXFP4_MOE.gguf", "X-Q8_0.gguf", "X-UD-Q2_K_XL.gguf", "imatrix_unsloth.gguf"],
    "dynamic": ["X-UD-Q4_K_XL.gguf", "X-UD-Q8_K_XL.gguf", "X-UD-IQ1_S.gguf", "X-BF16.gguf"],
    "weighted": ["X.i1-Q4_K_M.gguf", "X.i1-IQ4_XS.gguf", "X.i1-Q6_K.gguf", "X.imatrix.gguf"],
    "twice": ["x-q4_k_m.gguf", *split("x-q4_k_m"), *split("x-q8_0")],
    "folders": [*split("Q4_K_M/X-Q4_K_M"), *split("X-Q8_0/X-Q8_0"), "mmproj-F16.gguf"],
}


def on_disk(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def named(path):
    return path and Path(path).read_text()


@pytest.mark.parametrize(
    ("layout", "selector", "model", "projector"),
    [
        ("drafter", "", "Eye-UD-Q4_K_XL.gguf", None),
        ("head", "", "X-Q8_0.gguf", "mmproj-F16.gguf"),
        ("experts", "", "X-MXFP4_MOE.gguf", None),
        ("experts", ":mxfp4_moe", "X-MXFP4_MOE.gguf", None),
        ("experts", ":MXFP4", "X-MXFP4_MOE.gguf", None),
        ("dynamic", "", "X-UD-Q4_K_XL.gguf", None),
        ("dynamic", ":UD-IQ1_S", "X-UD-IQ1_S.gguf", None),
        ("weighted", "", "X.i1-Q4_K_M.gguf", None),
        ("weighted", ":i1-Q6_K", "X.i1-Q6_K.gguf", None),
        ("weighted", ":Q6_K", "X.i1-Q6_K.gguf", None),
        ("twice", "", "x-q4_k_m.gguf", None),
        ("twice", ":Q8_0", "x-q8_0-00001-of-00002.gguf", None),
        ("twice", ":x-q4_k_m-00002-of-00002.gguf", "x-q4_k_m-00001-of-00002.gguf", None),
        ("folders", "", "Q4_K_M/X-Q4_K_M-00001-of-00002.gguf", "mmproj-F16.gguf"),
        ("folders", ":Q8_0", "X-Q8_0/X-Q8_0-00001-of-00002.gguf", "mmproj-F16.gguf"),
    ],
)
def test_each_layout_gives_its_model(
    get, hub, remote, tmp_path, layout, selector, model, projector
):
    folder = on_disk(tmp_path / "x", LAYOUTS[layout])
    remote.publish("acme/x", folder)
    found = (
        get(f"acme/x{selector}"),
        hub.fetch(f"{folder}{selector}"),
        hub.fetch(f"{folder}/{model}"),
    )
    for files in found:
        assert (named(files.model), named(files.projector)) == (model, projector)
        assert named(files.head) == ("mtp-X-Q8_0.gguf" if layout == "head" else None)


def test_a_served_folder_lists_each_model_once(tmp_path):
    folder = on_disk(tmp_path, [*LAYOUTS["twice"], *LAYOUTS["drafter"]])
    assert set(expand(str(folder))) == {"x-q4_k_m", "x-q8_0", "Eye-UD-Q4_K_XL"}


def test_an_importance_matrix_is_refused_by_name(hub, tmp_path):
    source = on_disk(tmp_path, LAYOUTS["weighted"]) / "X.imatrix.gguf"
    with pytest.raises(SourceError, match="is an importance matrix"):
        fetch_sources(ModelSettings(source=str(source)), hub.fetch)


def test_files_of_another_model_are_not_borrowed(hub, tmp_path):
    names = ["A-Q4_0/a-Q4_0.gguf", "b/b-Q4_0.gguf", "b/mmproj-F16.gguf", "generation_config.json"]
    files = hub.fetch(str(on_disk(tmp_path / "x", names) / names[0]))
    assert (files.projector, files.configs) == (None, ())


def test_a_generation_config_comes_along_and_is_updated_alone(get, hub, remote, tiny_model):
    weights = tiny_model.read_bytes()

    def publish(**config):
        files = {"x-Q4_0.gguf": weights, "generation_config.json": json.dumps(config).encode()}
        remote.publish("acme/x", files)

    publish(temperature=0.6, top_k=None, max_new_tokens=20)
    old = get("acme/x")
    assert read_defaults(hub.fetch("acme/x")).sampling == {"temperature": 0.6}
    publish(top_k=20)
    assert read_defaults(get("acme/x", refresh=True)).sampling == {"top_k": 20}
    assert [name for name, _ in remote.downloads].count("x-Q4_0.gguf") == 1
    assert not Path(old.configs[0]).exists()


def test_a_converted_model_keeps_its_prompts(get, remote, tmp_path):
    write_bert(folder := tmp_path / "encoder")
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Q: "}}')
    remote.publish("acme/encoder", folder)
    for source in ("acme/encoder", str(folder)):
        assert read_defaults(get(source)).prompts == {"query": "Q: "}


@pytest.fixture
def sleeps(remote, monkeypatch):
    remote.publish("acme/x", {"x-Q4_0.gguf": bytes(range(250))})
    sleeps = []
    clock = SimpleNamespace(sleep=sleeps.append, time=time.time)
    monkeypatch.setattr("app.hub.remote.time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    return sleeps


@pytest.mark.parametrize("route", ["info", "tree", "file"])
def test_a_rate_limit_is_waited_for_and_reported(get, remote, sleeps, route):
    remote.rate_limits[route] = [{"RateLimit": '"api";r=0;t=55'}, *[{"Retry-After": "120"}] * 3]
    reports = []
    get("acme/x", report=reports.append)
    assert [each.seconds for each in reports if isinstance(each, Waiting)] == [55, 120, 120, 120]
    assert sleeps == [56, 121, 121, 121]


def test_the_server_logs_the_wait(hub, remote, sleeps, caplog):
    remote.rate_limits["file"] = [{"Retry-After": "0"}]
    hub.fetch("acme/x")
    assert "The Hub asks for a wait of 0 s" in caplog.text


def test_a_rate_limit_that_does_not_end_is_explained(get, remote, sleeps):
    remote.rate_limits["file"] = [{"Retry-After": formatdate(time.time() + 7200, usegmt=True)}]
    with pytest.raises(SourceError, match="a wait of 120 minutes"):
        get("acme/x")
    assert sleeps == []
    remote.rate_limits["file"] = [{"Retry-After": "1"}] * 6
    with pytest.raises(SourceError, match=r"rate limit keeps refusing.*HF_TOKEN"):
        get("acme/x")


@pytest.mark.parametrize("cut_after", [None, 7])
def test_a_file_too_large_for_one_response_comes_in_ranges(
    get, remote, sleeps, monkeypatch, cut_after
):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 200)
    remote.largest_response, remote.cut_after = 200, cut_after
    assert Path(get("acme/x").model).read_bytes() == bytes(range(250))
    assert [start for _, start in remote.downloads] == list(range(0, 250, cut_after or 20))
    assert sleeps == []
