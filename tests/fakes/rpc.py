"""llama.cpp's own RPC server on loopback, lending its CPU as a device of type GPU."""

import ctypes
import socket
import subprocess
import sys
from pathlib import Path


class RpcServer:
    def __init__(self, devices=1, memory=0):
        """Each device claims to have `memory` bytes, all free. By default it has the host's."""
        self._arguments = [str(devices), str(memory)]
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
            # This leaves the port in TIME_WAIT, so that it is given to no other test meanwhile.
            with socket.create_connection(unused.getsockname()):
                unused.accept()[0].close()
        self.address = f"127.0.0.1:{self._port}"
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        # The server itself runs this module, and has no use for FastAPI.
        from tests.e2e.server import wait_until

        if self._process is None:
            command = [sys.executable, "-m", "tests.fakes.rpc", self.address, *self._arguments]
            self._process = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], stdout=subprocess.DEVNULL
            )
            wait_until(self._is_listening, "the RPC server")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _is_listening(self):
        assert self._process.poll() is None, "The RPC server exited. Was GGML_RPC on in the build?"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self._port)) == 0


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.POINTER(ctypes.c_size_t)] * 2)
def _claim_memory(_, free, total):
    free[0] = total[0] = int(sys.argv[3])


def _serve(address, count, memory):
    from app.core.children import die_with_parent
    from app.llama import library, private

    die_with_parent()
    library.start()
    text, size, pointer = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p
    # Through the registry, since a wheel for other machines does not link this backend.
    rpc = private.backend_named(b"RPC")
    found = private._backend_function(rpc, b"ggml_backend_rpc_start_server")
    start = ctypes.CFUNCTYPE(None, text, text, size, size, pointer)(found)
    devices = (pointer * count)(*[library.device_handle("CPU")] * count)
    if memory:
        # A ggml device starts with its functions, and the third reports its memory.
        (pointer * 3).from_address(devices[0])[2] = ctypes.cast(_claim_memory, pointer)
    start(address.encode(), None, 1, count, devices)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
