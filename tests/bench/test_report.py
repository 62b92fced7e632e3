from xml.etree import ElementTree

import msgspec
import pytest

from app.bench import report
from app.bench.chart import chart
from app.bench.client import Reply
from app.bench.comparison import CORRAL, NO_LINGER, PEER, SERVERS
from app.bench.figures import summarize
from app.bench.results import Measurement, Results, Spread
from app.core.errors import ConfigError


def runs(workload, server, figure, values, **fields):
    return [
        Measurement(
            workload=workload, server=server, repetition=i, seed=0, figures={figure: v}, **fields
        )
        for i, v in enumerate(values)
    ]


def results(*groups, servers=SERVERS, threads="2"):
    flat = [measurement for group in groups for measurement in group]
    setup = {"threads": threads}
    return Results(setup=setup, servers=list(servers), judged=True, measurements=flat)


def test_rates_count_overlapping_time_once():
    counts = {"prompt_tokens": 100, "generated_tokens": 3}
    replies = [
        Reply(sent=0, arrivals=[2, 3, 4], **counts),
        Reply(sent=1, arrivals=[4, 5, 10], **counts),
    ]
    assert summarize(replies, 10) == {
        "seconds": 10,
        "tokens_per_second": 0.6,
        "prefill_tokens_per_second": 50,
        "decode_tokens_per_second": 0.5,
        "first_token_p50": 2,
        "gap_p50": 1,
        "gap_p95": 5,
        "gap_worst": 5,
    }


def test_ratios_pair_repetitions_and_favour_the_subject_above_one():
    race = results(
        runs("shared", CORRAL, "seconds", [10, 20, 5, 1]),
        runs("shared", PEER, "seconds", [30, 20, 10]),
        runs("single", CORRAL, "tokens_per_second", [90]),
        runs("single", PEER, "tokens_per_second", [60]),
    )
    assert race.ratio("shared", PEER, "seconds") == Spread(2, 1, 3, 3)
    text = report.markdown(race)
    assert "2.00x (1.00 to 3.00); target 2.20x, missed" in text
    assert "1.50x (1.50 to 1.50); target 0.97x, met" in text


def test_swaps_are_judged_against_corral_without_lingering():
    race = results(runs("swap", CORRAL, "loads", [3]), runs("swap", NO_LINGER, "loads", [15]))
    assert "5.00x (5.00 to 5.00); target 4.00x, met" in report.markdown(race)


def test_bounds_are_judged_in_their_own_direction():
    text = report.markdown(
        results(runs("revive", CORRAL, "revival", [4]), runs("footprint", CORRAL, "health", [0.9]))
    )
    assert "4x; target 5x, missed" in text
    assert "900 ms; target 1.5 s, met" in text


def test_failed_runs_are_left_out_and_reported():
    race = results(
        runs("shared", CORRAL, "seconds", [0.1], errors=["HTTP 500"]),
        runs("shared", PEER, "seconds", [20]),
    )
    assert race.ratio("shared", PEER, "seconds") is None
    assert "| failed | 20 s |" in report.markdown(race)
    assert "HTTP 500" in next(report.warnings(race))


def test_a_short_reply_does_not_pass_for_a_fast_one():
    race = results(
        runs("shared", CORRAL, "seconds", [1], generated_tokens=200),
        runs("shared", PEER, "seconds", [2], generated_tokens=384),
    )
    assert list(report.warnings(race)) == [
        "shared: Corral counted 200 generated tokens, and llama-server 384."
    ]


def test_merging_replaces_only_what_was_redone(tmp_path):
    saved = tmp_path / "results.json"
    old = results(runs("shared", CORRAL, "seconds", [1, 2]), runs("turns", CORRAL, "seconds", [3]))
    saved.write_bytes(msgspec.json.encode(old))
    new = results(runs("shared", CORRAL, "seconds", [9]))
    new.keep_from(new.read_earlier(saved))
    assert [m.figures["seconds"] for m in new.measurements] == [9, 3]
    with pytest.raises(ConfigError, match="threads was 2, and is now 4"):
        results(threads="4").read_earlier(saved)


def test_the_chart_draws_bars_in_proportion_and_escapes_names():
    names = ["a<&>", "b"]
    svg = chart(
        results(
            runs("shared", names[0], "seconds", [5]),
            runs("shared", names[1], "seconds", [20]),
            servers=names,
        )
    )
    root = ElementTree.fromstring(svg)
    ours, theirs = (float(bar.get("width")) for bar in root.findall("{*}g/{*}rect"))
    assert theirs == 4 * ours
    assert {"a<&>", "shared · 4.00x"} <= set(root.itertext())
