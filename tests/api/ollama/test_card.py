from pathlib import Path

import gguf
import pytest

from app.core.errors import SourceError
from app.hub.gguf_header import read_header
from tests.api.wire import post
from tests.e2e.server import SCRIPTED_CORRAL, launch, serve_scripted
from tests.fakes.ollama_store import add_model
from tests.fakes.tiny_models import write_tiny_model


def test_the_header_is_read_as_the_gguf_package_reads_it(tiny_model):
    header, reader = read_header(str(tiny_model)), gguf.GGUFReader(tiny_model)
    fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    assert header.metadata.keys() == fields.keys()
    assert all(value in (None, fields[key]) for key, value in header.metadata.items())
    assert header.parameters == sum(tensor.n_elements for tensor in reader.tensors)


@pytest.mark.parametrize("keep", [0, 6, 30, 900])
def test_a_cut_file_is_refused_by_name(tiny_model, tmp_path, keep):
    (path := tmp_path / "cut.gguf").write_bytes(Path(tiny_model).read_bytes()[:keep])
    with pytest.raises(SourceError, match=r"cut\.gguf"):
        read_header(str(path))


def test_models_are_described_from_their_files_alone(tmp_path):
    models = {
        "plain": write_tiny_model(tmp_path / "plain.gguf", context=777),
        "coder": write_tiny_model(tmp_path / "coder.gguf", infill=True, chat_template="<think>"),
        "embed": write_tiny_model(tmp_path / "embed.gguf", "bert"),
    }
    # A scripted worker could not load these.
    with serve_scripted(models) as server:
        shown = {name: post(server, "/api/show", model=name) for name in models}
        listed = server.http.get("/api/tags").json()["models"]
    assert {name: each["capabilities"] for name, each in shown.items()} == {
        "plain": ["completion", "tools"],
        "coder": ["completion", "tools", "insert", "thinking"],
        "embed": ["embedding"],
    }
    assert shown["plain"]["model_info"]["llama.context_length"] == 777
    assert [each["capabilities"] for each in listed] == [s["capabilities"] for s in shown.values()]
    assert (listed[0]["details"]["context_length"], listed[0]["details"]["embedding_length"]) == (
        777,
        64,
    )
    assert [".Suffix" in each["template"] for each in shown.values()] == [False, True, False]
    assert [each["size"] for each in listed] == [Path(p).stat().st_size for p in models.values()]
    assert len({each["digest"] for each in listed}) == 3


def test_a_model_in_ollamas_store_shows_its_own_settings(tiny_model, tmp_path):
    params = {"num_ctx": 512, "stop": ["a", "b"]}
    add_model(tmp_path, "terse:latest", Path(tiny_model), system="Be terse.", params=params)
    with launch(tmp_path, command=SCRIPTED_CORRAL) as server:
        shown = post(server, "/api/show", model="terse")
    assert (shown["system"], shown["model_info"]["llama.context_length"]) == ("Be terse.", 512)
    assert shown["parameters"].split()[-6:] == ["stop", '"a"', "stop", '"b"', "num_ctx", "512"]
