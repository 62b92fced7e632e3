"""Conversions by llama.cpp's converter, with stand-ins for it, for its packages and for pip."""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest

import app
from app.core.errors import SourceError
from app.hub.convert.upstream.installation import install_command
from app.hub.store import Hub
from tests.e2e.server import clean_environment, wait_until
from tests.fakes.checkpoints import write_bert, write_llama
from tests.fakes.tiny_models import write_tiny_model
from tests.hub.test_convert import cached_files, tensor_types

ROOT = Path(app.__file__).parent.parent
KNOWN = ["NewForCausalLM", "LlamaForCausalLM", "BertModel", "ModernBertModel", "Sees"]
KNOWN += ["XLMRobertaForSequenceClassification", "DistilBertForSequenceClassification"]
SOURCE = {
    "convert_hf_to_gguf.py": Path(__file__).with_name("stand_in.py").read_text(),
    "conversion/__init__.py": (
        f"TEXT_MODEL_MAP: dict = {dict.fromkeys(KNOWN, 'module')}\n"
        "MMPROJ_MODEL_MAP: dict = {'Sees': 'module'}\n"
    ),
    "src/llama.cpp": "",
}
PIP = """
import pathlib, shutil, sys
archive = pathlib.Path(__file__).with_name("source.tar.gz")
if not archive.exists():
    sys.exit("ERROR: No matching distribution found for " + sys.argv[-1])
shutil.copy(archive, sys.argv[sys.argv.index("--dest") + 1])
"""


@pytest.fixture(autouse=True)
def extra(tmp_path, monkeypatch):
    """A folder of packages, which this process and its children see first."""
    folder = tmp_path / "extra"
    (folder / "google").mkdir(parents=True)
    for module in ("torch", "transformers", "sentencepiece", "google/protobuf"):
        (folder / f"{module}.py").touch()
    (folder / "pip.py").write_text(PIP)
    with tarfile.open(folder / "source.tar.gz", "w:gz") as archive:
        for name, text in SOURCE.items():
            member = tarfile.TarInfo(f"bindings/vendor/llama.cpp/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}")
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "calls"))
    monkeypatch.setenv("STAND_IN_MODEL", str(write_tiny_model(tmp_path / "tiny.gguf")))
    (tmp_path / "calls").touch()
    yield folder
    sys.modules.pop("google", None)


@pytest.fixture
def calls(tmp_path):
    return lambda: list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))


@pytest.fixture
def new(tmp_path):
    """Writes a checkpoint that Corral's own converter does not know."""

    def write(architecture="NewForCausalLM", **config):
        return write_llama(tmp_path / "new", architectures=[architecture], **config)

    return write


def test_a_repository_is_converted_once_and_then_needs_no_extra(
    get, hub, remote, new, calls, monkeypatch
):
    folder = new(shards=2)
    for name in ("tokenizer.model", "README.md", "model.safetensors.index.json", "train.json"):
        (folder / name).write_text("{}")
    remote.publish("acme/New", folder)
    files = get("acme/New")
    assert cached_files(hub) == ["New-Q8_0.gguf", "index.json"]
    rehearsal, conversion = calls()
    assert (rehearsal["step"], conversion["type"]) == ("vocabulary", "q8_0")
    assert set(conversion["files"]) == {path.name for path in folder.iterdir()} - {"train.json"}
    assert not [name for name in rehearsal["files"] if "safetensors" in name]

    monkeypatch.setitem(sys.modules, "torch", None)
    (folder / "README.md").write_text("A better card")
    remote.publish("acme/New", folder)
    assert hub.fetch("acme/new:q8_0") == get("acme/New", refresh=True) == files
    assert len(calls()) == 2


@pytest.mark.parametrize("missing", ["torch", "transformers", "sentencepiece"])
def test_without_the_extra_the_error_gives_its_command(get, hub, remote, new, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    remote.publish("acme/new", new())
    with pytest.raises(SourceError, match="architecture NewForCausalLM") as refusal:
        get("acme/new")
    assert f"`{install_command()}`" in refusal.value.message
    assert ("model.safetensors", 0) not in remote.downloads
    assert hub.cache.repos() == []


def test_the_command_suits_a_checkout_and_an_installed_wheel(monkeypatch, tmp_path):
    pip = [sys.executable, "-m", "pip", "install"]
    locked = ["--constraint", str(ROOT / "requirements.lock")]
    assert shlex.split(install_command()) == [*pip, *locked, "--editable", f"{ROOT}[convert]"]
    monkeypatch.setattr(app, "__file__", str(tmp_path / "site-packages/app/__init__.py"))
    assert shlex.split(install_command()) == [*pip, f"corral[convert]=={app.__version__}"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "pip" in project["optional-dependencies"]["convert"]


@pytest.mark.parametrize(
    ("architecture", "selector", "asked", "named"),
    [
        ("NewForCausalLM", ":bf16", "bf16", "BF16"),
        ("NewForCausalLM", ":q4_0", "f16", "Q4_0"),
        ("ModernBertModel", "", "f16", "F16"),
    ],
)
def test_quantisations(get, hub, new, calls, architecture, selector, asked, named):
    files = get(f"{new(architecture)}{selector}")
    assert [call["type"] for call in calls()] == [asked]
    assert cached_files(hub) == ["index.json", f"new-{named}.gguf"]
    if named == "Q4_0":
        assert tensor_types(files)["blk.0.attn_q.weight"] == "Q4_0"


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"attention_bias": True},
        {"quantization_config": {"quant_method": "fp8"}},
        {"tokenizer": {"normalizer": {"type": "NFKC"}}},
        {"tokenizer": {"pre_tokenizer": {"type": "Metaspace"}}},
    ],
)
def test_other_variants_of_llama_go_to_it(get, tmp_path, changes):
    files = get(str(write_llama(tmp_path / "m", **changes)))
    assert gguf.GGUFReader(files.model).fields["general.name"].contents() == "tiny-plain"


def test_a_bert_with_sentencepiece_is_presented_as_xlm_roberta(get, tmp_path, calls):
    folder = write_bert(tmp_path / "m", pad_token_id=0)
    (folder / "tokenizer.json").write_text('{"model": {"vocab": [["a", -1.0]]}}')
    get(str(folder))
    config = calls()[0]["configs"]["config.json"]
    assert (config["architectures"], config["pad_token_id"]) == (["XLMRobertaModel"], None)
    assert "XLM" not in (folder / "config.json").read_text()


@pytest.mark.parametrize(("architecture", "sees"), [("Sees", True), ("NewForCausalLM", False)])
def test_a_projector_is_made_where_llama_cpp_has_one(get, new, calls, architecture, sees):
    files = get(str(new(architecture, vision_config={})))
    assert bool(files.projector and Path(files.projector).exists()) == sees
    assert [call["step"] for call in calls()] == ["projector"] * sees + ["model"]


def test_it_is_shown_no_code_and_no_way_to_any(get, new, calls, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "/holds/other/repositories")
    code = {"auto_map": {"AutoTokenizer": ["acme/other--custom.Tokenizer", None]}}
    folder = new(**code, text_config=code)
    (folder / "tokenizer_config.json").write_text(json.dumps(code))
    (folder / "custom.py").touch()
    (folder / "pytorch_model.bin").touch()
    get(str(folder))
    [call] = calls()
    assert {Path(name).suffix for name in call["files"]} == {".json", ".safetensors"}
    assert "custom" not in json.dumps(call["configs"])
    assert call["hub"].keys() == {"HF_HOME", "HF_HUB_OFFLINE"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architectures": ["MPNetModel"]}, "cannot run its architecture, MPNetModel. Use another"),
        ({"modules": ["Dense"]}, "Dense module"),
        ({"pooling": "max_tokens"}, "max_tokens pooling"),
        ({"architectures": ["XLMRobertaForSequenceClassification"]}, "several labels"),
        ({"architectures": ["DistilBertForSequenceClassification"], "num_labels": 1}, "ReLU"),
        (
            {"on_vocabulary": "NotImplementedError: BPE pre-tokenizer was not recognized - update"},
            "does not know its tokenizer",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_are_downloaded(
    get, hub, remote, tmp_path, changes, reason
):
    changes = {"architectures": ["ModernBertModel"]} | changes
    remote.publish("acme/odd", write_bert(tmp_path / "odd", **changes))
    with pytest.raises(SourceError, match=reason):
        get("acme/odd")
    assert ("model.safetensors", 0) not in remote.downloads
    assert hub.cache.repos() == []


def test_a_rehearsal_that_only_lacks_the_weights_stops_nothing(get, remote, new):
    remote.publish("acme/new", new(on_vocabulary="KeyError: 'lm_head.weight'"))
    assert Path(get("acme/new").model).exists()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ValueError: Can not map tensor 'x'\nand more", r"\(ValueError: Can not map tensor 'x'\)"),
        ("ERROR:hf-to-gguf:Model New is not supported", r"\(Model New is not supported\)"),
        ("die", "lack of memory"),
    ],
)
def test_a_failure_is_explained_and_leaves_nothing(get, hub, new, fault, reason):
    with pytest.raises(SourceError, match=reason):
        get(str(new("Sees", vision_config={}, on_model=fault)))
    assert hub.cache.repos() == []


def test_after_a_failure_the_weights_are_not_downloaded_again(get, hub, remote, new):
    folder = new(on_model="die")
    remote.publish("acme/new", folder)
    for _ in range(2):
        with pytest.raises(SourceError, match="lack of memory"):
            get("acme/new")
    assert remote.downloads.count(("model.safetensors", 0)) == 1
    assert cached_files(hub) == sorted(path.name for path in folder.iterdir())


def is_half_written(hub):
    return any(hub.cache.folder.glob("models/*/scratch/model.gguf"))


def test_a_cancelled_conversion_leaves_nothing(hub, new):
    cancelled = threading.Event()
    with ThreadPoolExecutor() as threads:
        fetch = threads.submit(hub.fetch, str(new(on_model="hang")), cancelled=cancelled)
        try:
            wait_until(lambda: is_half_written(hub) or fetch.done())
            [repo] = hub.cache.repos()
            repo.sweep()
            assert is_half_written(hub)
        finally:
            cancelled.set()
        with pytest.raises(SourceError, match="cancelled"):
            fetch.result()
    assert hub.cache.repos() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_leaves_nothing(hub, new, number):
    command = [sys.executable, "-m", "app.cli", "pull", str(new(on_model="hang"))]
    variables = {name: os.environ[name] for name in ("PYTHONPATH", "STAND_IN_LOG")}
    variables["CORRAL_HUB_CACHE_DIR"] = str(hub.cache.folder)
    with subprocess.Popen(command, env=clean_environment(variables)) as parent:
        try:
            wait_until(lambda: is_half_written(hub) or parent.poll() is not None)
            assert is_half_written(hub)
        finally:
            parent.send_signal(number)
    wait_until(lambda: hub.cache.repos() == [])


def test_what_a_power_cut_left_goes_at_the_next_fetch(get, hub, remote):
    remote.publish("acme/m", {"m.gguf": b"whole"})
    scratch = hub.cache.folder / "models/acme--m/scratch"
    scratch.mkdir(parents=True)
    (scratch / "model.gguf").write_bytes(b"half")
    get("acme/m")
    assert cached_files(hub) == ["index.json", "m.gguf"]


def test_the_converter_is_fetched_once_and_without_the_rest_of_the_source(get, hub, new, extra):
    get(f"{new()}:F16")
    [converter] = hub.cache.folder.glob("converter-*")
    assert {path.name for path in converter.iterdir()} == {"convert_hf_to_gguf.py", "conversion"}
    (extra / "source.tar.gz").unlink()
    assert Path(get(f"{new()}:F32", offline=True).model).exists()


def test_a_converter_that_cannot_be_fetched_is_explained(get, hub, settings, new, extra):
    with pytest.raises(SourceError, match=r"hub\.offline.*copy .*converter-"):
        Hub(settings.model_copy(update={"offline": True})).fetch(str(new()))
    (extra / "source.tar.gz").unlink()
    with pytest.raises(SourceError, match=r"No matching distribution found for llama-cpp-python=="):
        get(str(new()))
    assert not list(hub.cache.folder.glob("converter-*"))
