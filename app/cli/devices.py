"""`corral devices`: lists the CPU and the GPUs that llama.cpp can use."""

import asyncio

import typer

from app.cli.options import ConfigOption
from app.cli.tables import print_table
from app.core.devices import format_size


def devices(config: ConfigOption = None) -> None:
    """List the devices that models can be placed on."""
    from app.config.load import load_settings
    from app.pool.hardware.devices import Devices

    found = Devices(load_settings(config).pool)
    asyncio.run(found.discover())
    rows = []
    for device in found.list():
        sizes = map(format_size, (device.total_bytes, device.free_bytes))
        rows.append(
            (device.index, device.name, device.type, device.backend, *sizes, device.description)
        )
    print_table(("INDEX", "NAME", "TYPE", "BACKEND", "TOTAL", "FREE", "DESCRIPTION"), rows)
    if build := found.build:
        typer.echo(f"\nllama.cpp {build.llama_cpp}, built for {', '.join(build.backends)}")
