import pytest

from tests.clients.conftest import snippet
from tests.clients.test_clients import assert_prints
from tests.e2e.server import serve
from tests.fakes.pdfs import lines, write_pdf

pytestmark = pytest.mark.slow


def test_a_pipeline_with_a_long_chunk_and_a_pdf(run, tmp_path):
    from tests import real_models

    # One chunk of LlamaIndex's default size, which is more than the embedder takes.
    filler = "The ferry crosses the bay twice a day, if the weather is calm. " * 45
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/ferry.txt").write_text(filler)
    (tmp_path / "notes/dog.txt").write_text("The harbour master's dog is called Borzo.")
    (tmp_path / "report.pdf").write_bytes(write_pdf(lines("The lighthouse was built in 1874.")))
    models = {
        "chat": real_models.chat_model().model,
        "embed": {"source": real_models.embedding_model().model, "defaults": {"truncate": True}},
    }
    with serve(models) as server:
        output = run("python", "-c", snippet("LlamaIndex", server), cwd=tmp_path)
        assert "truncated=input[" in server.log.replace('"', "")
    assert_prints(output, {"index": ".*Borzo.*", "pdf": ".*1874.*"})
