"""What the worker's loop sends, and when."""

import pytest

from app.core.jobs import Embed
from app.core.prompt import Prompt, Text
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.harness import generate, worker


@pytest.mark.parametrize(
    ("kind", "options", "job"),
    [
        ("plain", {}, generate("a prompt")),
        ("bert", {"task": "embed", "max_outputs": 512}, Embed(inputs=[Prompt([Text("a text")])])),
    ],
)
def test_a_job_is_reported_as_running_before_its_first_pass(tmp_path, kind, options, job):
    with worker(write_tiny_model(tmp_path / "model.gguf", kind), options) as running:
        assert running.run(job).usage.prompt_tokens
        assert running.schedulings == [(None, 1)]
