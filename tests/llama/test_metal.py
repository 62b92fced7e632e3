"""An integrated GPU's use is charged to the host too, so a Mac's GPU must be listed as one."""

import pytest

from app.llama import library, private


@pytest.mark.parametrize(
    ("backend", "machine", "kind"),
    [("MTL", "arm64", "igpu"), ("MTL", "x86_64", "gpu"), ("RPC", "arm64", "gpu")],
)
def test_apple_silicon_shares_the_hosts_memory(monkeypatch, backend, machine, kind):
    def as_a_gpu(_, properties):
        properties.description, properties.type = b"Apple M4", private.GGML_BACKEND_DEVICE_TYPE_GPU

    library.start()
    monkeypatch.setattr(private, "device_properties", as_a_gpu)
    monkeypatch.setattr(library, "backend_of", lambda _: backend)
    monkeypatch.setattr(library.platform, "machine", lambda: machine)

    assert {device.type for device in library.devices()} == {kind}
