"""A step that finds no memory."""

import subprocess
import sys

from tests.e2e.server import ROOT
from tests.fakes.tiny_models import write_tiny_model

# The logits of 512 rows take 64 MiB, which llama.cpp allocates when they are first asked for.
STEPS = """
import resource, sys, psutil
from app.core.loading import LoadOptions
from app.engine.runner import BatchEntry, StepError
from app.llama import library
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner

library.start()
runner = LlamaRunner(LoadedModel(sys.argv[1], LoadOptions(max_sequences=1, max_outputs=512)))
size, (_, hard) = psutil.Process().memory_info().vms, resource.getrlimit(resource.RLIMIT_AS)
for limit in (size + 2**25, size + 2**25, hard):
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        runner.launch([BatchEntry(0, 0, [5] * 512, 512)])
        print(len(runner.collect()))
    except StepError as error:
        print(error)
"""


def test_it_names_the_settings_and_can_be_tried_again(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", vocab_size=2**15)
    output = subprocess.check_output([sys.executable, "-c", STEPS, path], cwd=ROOT, text=True)
    first, second, rows = output.splitlines()
    assert all("memory ran out" in line and "`context`" in line for line in (first, second))
    assert rows == "512"
