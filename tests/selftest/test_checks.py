"""Each check passes on a sound server, and fails when what it checks is broken there.

The limits in `app/selftest/logits.py` lie between these differences, which were measured on logits
with a standard deviation of 3. The faults are those of `FAULTS`.

    Check          Rounding, on a CPU                     The fault
    logits         0.03 to 0.07                           0.76
    batching       0.04                                   7.8
    shared_prefix  0                                      0.94
    spill          0.000001                               1.1
    window         0.0007, or 0.016 with F16 weights      5.8
    hybrid         0.000002, or 0.007 with F16 weights    7.8
"""

from contextlib import closing

import pytest

from app.config.settings import PoolSettings
from app.selftest.run import CHECKS, run_check
from app.selftest.server import ServerUnderTest

# One for each check. The `load` check fails in test_command.py.
FAULTS = [
    ("logits", "decode is scaled wrongly", "computes wrongly"),
    ("batching", "large batches swap two rows", "disturb each other"),
    ("shared_prefix", "sharing loses a cell", "cells are wrong"),
    ("spill", "restoring loses a cell", "cells are wrong"),
    ("vram_gauge", "the gauge is stuck", "rose by 0.0 MiB"),
    ("projection", "the cache is larger than projected", "kv_cache on RPC0"),
    ("window", "a window takes several micro-batches", "wrong answers"),
    ("hybrid", "a checkpoint is the wrong one", "wrong answers"),
]
FURTHER_FAULTS = [
    ("logits", "prefill is scaled wrongly", "computes wrongly"),
    ("logits", "decode gives a NaN", "not numbers"),
    ("batching", "nothing is batched", "never shared a step"),
    ("shared_prefix", "nothing is shared", "Only 0 of"),
    ("spill", "nothing is spilled", "Only 0 of"),
    ("window", "nothing is shared", "Too little was reused"),
    ("hybrid", "nothing is spilled", "Too little was reused"),
    ("vram_gauge", "there is no gauge", "has no corral_vram_used_bytes"),
    ("vram_gauge", "the driver is greedy", "more than all its buffers"),
    ("vram_gauge", "memory leaks", "fell by 0.0 MiB"),
    ("batching", "a shared step crashes", "exited with status 1"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, faulty_environment, rpc_address):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in faulty_environment.items():
            patch.setenv(name, value)
        pool = PoolSettings(rpc_servers=[rpc_address])
        started = ServerUnderTest(tmp_path_factory.mktemp("server"), "RPC0", pool)
    with closing(started.process):
        yield started


@pytest.mark.parametrize("check", CHECKS)
async def test_a_sound_server_passes(server, fault_file, check):
    fault_file.write_text("")
    result = await run_check(check, server)
    assert result.status == "passed", result.detail


@pytest.mark.parametrize(
    ("check", "fault", "said"),
    [*FAULTS, *(pytest.param(*case, marks=pytest.mark.slow) for case in FURTHER_FAULTS)],
)
async def test_a_fault_fails_its_check(server, fault_file, check, fault, said):
    await server.process.healthy()
    fault_file.write_text("")
    # Some faults of the first model's would fail its warm-up, and only one is meant for its load.
    await (server.unload() if check == "projection" else server.load())
    fault_file.write_text(fault)
    result = await run_check(check, server)
    print(result.detail)
    assert result.status == "failed" and said in result.detail
