import os
from pathlib import Path

import pytest

from tests.fakes.rpc import RpcServer


@pytest.fixture(scope="module")
def fault_file(tmp_path_factory):
    return tmp_path_factory.mktemp("fault") / "fault"


@pytest.fixture(scope="module")
def faulty_environment(fault_file):
    """A server under these variables has the fault that `fault_file` names."""
    fault_file.touch()
    search = [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")]
    return {
        "FAULT_FILE": str(fault_file),
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
        # Spinning threads crawl when they share cores with other tests.
        "OMP_THREAD_LIMIT": "1",
    }


@pytest.fixture(scope="module")
def rpc_address():
    with RpcServer() as server:
        yield server.address
