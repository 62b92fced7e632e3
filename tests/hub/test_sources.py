import pytest

from app.core.errors import SourceError
from app.hub.sources import HubSource, LocalSource, expand, parse


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("acme/m-GGUF", ("acme/m-GGUF", "", "main")),
        (" acme/m:q4_k_m ", ("acme/m", "q4_k_m", "main")),
        ("acme/m@v1.0", ("acme/m", "", "v1.0")),
        ("acme/m:dir/a b.gguf@refs/pr/3", ("acme/m", "dir/a b.gguf", "refs/pr/3")),
        ("hf.co/acme/m:Q8_0", ("acme/m", "Q8_0", "main")),
        ("https://huggingface.co/acme/m/", ("acme/m", "", "main")),
        ("https://huggingface.co/acme/m/tree/dev", ("acme/m", "", "dev")),
        ("https://hf.co/acme/m/resolve/v2/a%20b.gguf?download=true", ("acme/m", "a b.gguf", "v2")),
    ],
)
def test_hub_sources(typed, expected):
    assert parse(typed) == HubSource(*expected)


@pytest.mark.parametrize("typed", ["/no/such", "./a/b", "~/nothing", "models/a.gguf", "a.GGUF"])
def test_a_missing_path_is_not_sent_to_the_hub(typed):
    with pytest.raises(SourceError, match="There is no file or folder at /"):
        parse(typed)


@pytest.mark.parametrize("typed", ["", "llama3", "a/b/c", "a/b:", "a b/c", "x" * 5000, "a\0b"])
def test_anything_else_is_told_the_form(typed):
    with pytest.raises(SourceError, match=r"owner/repo\[:QUANT"):
        parse(typed)


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    touch(tmp_path, "mes modèles/été @2: [b].gguf", "acme/m/model.safetensors")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "mes modèles/été @2: [b].gguf"
    assert expand("~/mes modèles/été @2: [b].gguf") == {"été @2: [b]": str(file)}
    assert parse("acme/m") == LocalSource(tmp_path / "acme/m")
    assert parse("acme/m:q4_0") == LocalSource(tmp_path / "acme/m", "q4_0")
    assert expand("acme/m/") == {"m": str(tmp_path / "acme/m")}


def test_a_hub_source_is_its_own_id():
    assert expand("Acme/M:q4_0@v1") == {"Acme/M:q4_0@v1": "Acme/M:q4_0@v1"}


def test_a_folder_gives_each_model_once(tmp_path):
    touch(tmp_path, "a.gguf", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf", "x/m.gguf")
    touch(tmp_path, "y/m.gguf", "mmproj-a.gguf", "imatrix.gguf", "._a.gguf", ".old/c.gguf", "n.txt")
    (tmp_path / "x/loop").symlink_to(tmp_path)
    assert expand(str(tmp_path)) == {
        "a": str(tmp_path / "a.gguf"),
        "b": str(tmp_path / "b-00001-of-00002.gguf"),
        "x/m": str(tmp_path / "x/m.gguf"),
        "y/m": str(tmp_path / "y/m.gguf"),
    }


def test_a_folder_with_no_model_says_so(tmp_path):
    with pytest.raises(SourceError, match="holds no GGUF model"):
        expand(str(tmp_path))


def test_any_part_names_a_split_file_and_a_missing_part_is_named(tmp_path, hub):
    first, second = "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"
    touch(tmp_path, first, second)
    assert hub.fetch(str(tmp_path / second)).model == str(tmp_path / first)
    (tmp_path / second).unlink()
    with pytest.raises(SourceError, match=f"lacks {second}"):
        hub.fetch(str(tmp_path / first))


def test_a_file_and_its_folder_both_find_the_projector(tmp_path, hub):
    touch(tmp_path, "eyes-Q8_0.gguf", "mmproj-F16.gguf")
    files = hub.fetch(str(tmp_path / "eyes-Q8_0.gguf"))
    assert files.projector == str(tmp_path / "mmproj-F16.gguf")
    assert hub.fetch(str(tmp_path)) == files
