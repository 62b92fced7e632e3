from unittest.mock import patch

import gguf
import numpy as np
import pytest

from app.core.errors import WarmUpError
from app.core.events import LoadFailed
from app.worker.warm_up import WarmUp
from tests.fakes.runner import END, FakeRunner
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.harness import worker


@pytest.mark.parametrize(("on_gpu", "sizes"), [(True, [16, 1]), (False, [4, 1])])
def test_a_prompt_and_a_decode_step_run_and_leave_nothing_behind(on_gpu, sizes):
    runner = FakeRunner()
    WarmUp(on_gpu, END, 2048, lambda: None).decoder(runner, micro_batch=16)
    assert [len(entry) for (entry,) in runner.batches] == sizes
    assert runner.used_cells == 0


@pytest.mark.parametrize(("on_gpu", "rows"), [(True, 128), (False, 1)])
def test_a_gpu_computes_the_most_rows_of_logits_that_a_step_can_have(on_gpu, rows):
    runner = FakeRunner(cells=2000, batch_tokens=512, outputs=128)
    with patch.object(runner, "launch", wraps=runner.launch) as launch:
        WarmUp(on_gpu, END, 2048, lambda: None).decoder(runner, micro_batch=512)
    assert max(entry.outputs for call in launch.call_args_list for entry in call.args[0]) == rows


def test_no_pass_goes_beyond_the_models_last_position():
    runner = FakeRunner(cells=2000, batch_tokens=512)
    warm_up = WarmUp(True, END, 100, lambda: None)
    warm_up.decoder(runner, micro_batch=512)
    warm_up.fixed_cost(runner)
    assert max(len(entry) for (entry,) in runner.batches) == 100


def test_a_failed_pass_names_the_cause_and_the_settings():
    runner = FakeRunner()
    runner.refusals = iter([True])
    with pytest.raises(WarmUpError, match=r"warm-up failed.*`micro_batch_size`.*`devices`"):
        WarmUp(True, END, 2048, lambda: None).decoder(runner, micro_batch=16)


@pytest.mark.parametrize(
    ("kind", "options"), [("plain", {}), ("bert", {"task": "embed", "max_outputs": 512})]
)
def test_a_model_that_computes_nonsense_fails_at_its_load(tmp_path, kind, options):
    path = write_tiny_model(tmp_path / "model.gguf", kind)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.1.ffn_down.weight"].data[:] = np.nan
    with worker(path, options) as running:
        assert isinstance(running.loaded, LoadFailed)
        assert "not numbers. The file may be damaged" in running.loaded.reason
        assert not running.loaded.out_of_memory


def test_an_allocation_that_fails_is_worth_a_retry(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", width=512, layers=1)
    # The compute buffer for this micro-batch's attention would take terabytes.
    sizes = dict.fromkeys(["cache_tokens", "batch_size", "micro_batch_size"], 2**19)
    with worker(path, sizes | {"flash_attention": False}) as running:
        assert running.loaded.out_of_memory
        assert "lower `context`" in running.loaded.reason
