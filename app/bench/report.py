"""Results as tables, for the terminal and for Markdown."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from msgspec import Struct
from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from app.bench.comparison import BARE_LOOP, NO_LINGER, PEER, TUNED_PEER
from app.bench.figures import FIGURES
from app.bench.results import Results, Spread
from app.bench.workloads import FOOTPRINT, WORKLOADS, Goal

_DETAILS = (
    "seconds", "prefill_tokens_per_second", "decode_tokens_per_second", "first_token_p50",
    "gap_p50", "gap_p95", "gap_worst", "tool_calls", "memory", "outside_llama_cpp",
)  # fmt: skip
# Servers whose token counts differ by more than this share did not do the same work.
_TOKEN_TOLERANCE = 0.05


class Score(Struct, kw_only=True):
    """One goal of a workload, with each server's values. A ratio above 1 favours the first."""

    workload: str
    figure: str
    values: dict[str, Spread]
    ratios: dict[str, Spread]
    targets: dict[str, float]
    bound: float | None


@dataclass
class Table:
    """A table that prints as Markdown or through Rich. Empty columns are dropped."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def __post_init__(self) -> None:
        used = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        self.header = [self.header[i] for i in used]
        self.rows = [[row[i] for i in used] for row in self.rows]

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def __rich__(self) -> RichTable:
        table = RichTable(title=self.title, title_justify="left", box=box.SIMPLE_HEAD)
        for heading in self.header:
            table.add_column(Text(heading), overflow="fold")
        for row in self.rows:
            cells = [Text(cell) for cell in row]
            for cell in cells:
                cell.highlight_regex(r"\bmet\b", "green")
                cell.highlight_regex(r"\b(missed|failed)\b", "bold red")
            table.add_row(*cells)
        return table


def scores(results: Results) -> list[Score]:
    return [
        _score(results, name, goal)
        for name in results.workloads()
        for goal in WORKLOADS[name].goals
    ]


def _score(results: Results, workload: str, goal: Goal) -> Score:
    values = {name: results.spread(workload, name, goal.figure) for name in results.servers}
    rivals = results.servers[1:] if goal.bound is None else []
    ratios = {name: results.ratio(workload, name, goal.figure) for name in rivals}
    targets = {
        PEER: goal.against_defaults,
        TUNED_PEER: goal.against_best,
        NO_LINGER: goal.against_no_linger,
        BARE_LOOP: goal.against_bare_loop,
    }
    return Score(
        workload=workload,
        figure=goal.figure,
        values={name: value for name, value in values.items() if value},
        ratios={name: ratio for name, ratio in ratios.items() if ratio},
        targets={n: t for n, t in targets.items() if t and ratios.get(n) and results.judged},
        bound=goal.bound if results.judged else None,
    )


def tables(results: Results) -> list[Table]:
    judged = scores(results)
    rivals = results.servers[1:]
    details = [FIGURES[figure].label for figure in _DETAILS]
    every = [
        Table(
            "Medians",
            ["Workload", "Figure", *results.servers],
            [[*_name(s), *(_value(results, s, name) for name in results.servers)] for s in judged],
        ),
        Table(
            f"How many times better {results.servers[0]} does: median (range)",
            ["Workload", "Figure", *(f"against {name}" for name in rivals)],
            [[*_name(s), *(_ratio(s, name) for name in rivals)] for s in judged if s.ratios],
        ),
        Table(
            "Details",
            ["Workload", "Server", "runs", "tokens in", "tokens out", *details],
            list(_details(results)),
        ),
    ]
    return [table for table in every if table.rows]


def warnings(results: Results) -> Iterator[str]:
    """Yield the reasons to distrust a figure: failed requests and unequal token counts."""
    for workload in results.workloads():
        for server in results.servers:
            if errors := [error for m in results.of(workload, server) for error in m.errors]:
                yield (
                    f"{workload}: {server} failed {len(errors)} of its requests, and those runs "
                    f"are left out. The first: {errors[0]}"
                )
        if workload != "overfull":
            yield from _unequal_work(results, workload)


def markdown(results: Results) -> str:
    setup = "; ".join(f"{key}: {value}" for key, value in results.setup.items())
    notes = "".join(f"- {warning}\n" for warning in warnings(results))
    parts = [f"Set-up: {setup}.\n", *(table.markdown() for table in tables(results)), notes]
    return "\n".join(filter(None, parts))


def quantity(value: float, figure: str) -> str:
    unit = FIGURES[figure].unit
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    number = f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
    return f"{number}{unit}" if unit in ("", "%", "x") else f"{number} {unit}"


def _unequal_work(results: Results, workload: str) -> Iterator[str]:
    first, *rivals = results.servers
    ours = {m.repetition: m for m in results.clean(workload, first)}
    for rival in rivals:
        theirs = [m for m in results.clean(workload, rival) if m.repetition in ours]
        for count in "prompt_tokens", "generated_tokens":
            mine = sum(getattr(ours[m.repetition], count) for m in theirs)
            other = sum(getattr(m, count) for m in theirs)
            if abs(mine - other) > _TOKEN_TOLERANCE * max(mine, other):
                kind = count.replace("_", " ")
                yield f"{workload}: {first} counted {mine:,} {kind}, and {rival} {other:,}."


def _name(score: Score) -> list[str]:
    return [score.workload, FIGURES[score.figure].label]


def _verdict(target: str, met: bool) -> str:
    return f"; target {target}, {'met' if met else 'missed'}"


def _value(results: Results, score: Score, server: str) -> str:
    if server not in score.values:
        return "failed" if any(m.errors for m in results.of(score.workload, server)) else ""
    spread = score.values[server]
    text = quantity(spread.median, score.figure)
    if score.bound is None or server != results.servers[0]:
        return text
    if spread.low != spread.high:
        text += f" ({quantity(spread.low, score.figure)} to {quantity(spread.high, score.figure)})"
    more = FIGURES[score.figure].more_is_better
    met = spread.median >= score.bound if more else spread.median <= score.bound
    return text + _verdict(quantity(score.bound, score.figure), met)


def _ratio(score: Score, rival: str) -> str:
    if not (ratio := score.ratios.get(rival)):
        return ""
    text = f"{ratio.median:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"
    if target := score.targets.get(rival):
        text += _verdict(f"{target:.2f}x", ratio.median >= target)
    return text


def _details(results: Results) -> Iterator[list[str]]:
    for workload in results.workloads():
        for server in results.servers:
            runs = results.clean(workload, server)
            if not runs or workload == FOOTPRINT:
                continue
            spreads = {figure: results.spread(workload, server, figure) for figure in _DETAILS}
            yield [
                workload,
                server,
                str(len(runs)),
                f"{median(m.prompt_tokens for m in runs):,.0f}",
                f"{median(m.generated_tokens for m in runs):,.0f}",
                *(quantity(s.median, figure) if s else "" for figure, s in spreads.items()),
            ]
