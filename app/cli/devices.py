"""`corral devices`."""

import asyncio

import typer

from app.cli.options import ConfigOption


def devices(config: ConfigOption = None) -> None:
    """List the devices that models can be placed on."""
    from rich.console import Console
    from rich.table import Table

    from app.config.load import load_settings
    from app.core.devices import format_size
    from app.pool.devices import Devices

    found = Devices(load_settings(config).pool)
    asyncio.run(found.discover())
    table = Table("INDEX", "NAME", "TYPE", "BACKEND", "TOTAL", "FREE", "DESCRIPTION", box=None)
    for device in found.list():
        sizes = map(format_size, (device.total_bytes, device.free_bytes))
        table.add_row(
            str(device.index), device.name, device.type, device.backend, *sizes, device.description
        )
    Console(markup=False).print(table)
    if build := found.build:
        typer.echo(f"\nllama.cpp {build.llama_cpp}, built for {', '.join(build.backends)}")
