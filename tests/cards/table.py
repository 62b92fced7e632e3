"""The manual's table of what each card runs. `python -m tests.cards.table` prints it afresh."""

import asyncio
import tempfile
from pathlib import Path

from app.config.model import ModelSettings
from tests.cards.machine import CARDS, machine
from tests.cards.shapes import SHAPES, write_shape

MANUAL = Path(__file__).parents[2] / "docs" / "cards.md"


def cell(placement):
    options, layers = placement.options, placement.traits.layers
    context = f"{options.context:,}"
    if placement.gpu_layers < layers:
        return f"{context}, L {placement.gpu_layers}/{layers}"
    if options.cpu_moe_layers:
        return f"{context}, E {layers - 1 - options.cpu_moe_layers}/{layers - 1}"
    return f"**{context}**"


def published(name, card):
    (row,) = [line for line in MANUAL.read_text().splitlines() if line.startswith(f"| {name} |")]
    return row.strip("| ").split(" | ")[2 + list(CARDS).index(card)]


def main(folder):
    files = {name: write_shape(folder, name) for name in SHAPES}
    sizes = {name: Path(each.model).stat().st_size for name, each in files.items()}
    rows = {name: [name, f"{size / 1e9:.1f} GB"] for name, size in sizes.items()}
    for cards in CARDS.values():
        with machine(cards) as placer:
            for name, each in files.items():
                plan = placer.plan(each, ModelSettings(source="model"), held={})
                rows[name].append(cell(asyncio.run(plan)))
    for row in (["Model", "File", *CARDS], ["---"] * (2 + len(CARDS)), *rows.values()):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
