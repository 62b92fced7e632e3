"""`corral plan` and `corral devices`."""

import json
import re
import subprocess

import pytest

from tests.e2e.server import CORRAL, ROOT, clean_environment
from tests.fakes.rpc import RpcServer
from tests.fakes.tiny_models import write_tiny_model


def corral(*arguments):
    environment = clean_environment({"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "120"})
    command = [*CORRAL, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    write_tiny_model(folder / "big.gguf", layers=8, width=256)
    with RpcServer() as server:
        (folder / "corral.toml").write_text(
            f'[pool]\nrpc_servers = ["{server.address}"]\nmemory_budget = {{ RPC0 = "12MiB" }}\n'
            '[models.chat]\nsource = "big.gguf"\ncache_tokens = 512\nbatch_size = 128\n'
            'aliases = ["gpt"]\n'
        )
        yield folder / "corral.toml"


def test_devices(config):
    output = corral("devices", "--config", config).stdout
    assert re.search(r"0 +CPU +cpu +CPU +[\d.]+ GiB +[\d.]+ [GM]iB", output)
    assert re.search(r"1 +RPC0 +gpu +RPC .* 127\.0\.0\.1:", output)


def test_a_plan_for_a_file(tmp_path):
    output = corral("plan", write_tiny_model(tmp_path / "tiny.gguf"), "--context", 777).stdout
    assert re.search(r"context +777 tokens \(trained on 2048\)", output)
    # Two layers with 32 values of K and of V for each of 16384 tokens, two bytes each.
    assert re.search(r"CPU +0\.4 MiB +4\.0 MiB", output)


def test_a_plan_for_a_models_alias_follows_its_table_and_the_budget(config):
    result = corral("plan", "gpt", "--config", config)
    assert re.search(r"cache +512 tokens.*5 of 9 layers \(RPC0\)", result.stdout, re.DOTALL)
    assert re.search(r"RPC0 .* 12\.0 MiB", result.stdout)
    assert "warning: Only 5 of 9 layers" in result.stderr


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """There is room for two of its three models, and a fourth file is missing."""
    folder = tmp_path_factory.mktemp("pool")
    path = write_tiny_model(folder / "long.gguf", layers=8, context=2**18)
    alone = json.loads(corral("plan", path, "--context", 32768, "--json").stdout)["models"][0]
    budget = int(2.4 * sum(use["bytes"] for use in alone["memory"]))
    tables = "".join(f'[models.{name}]\nsource = "long.gguf"\n' for name in "abc")
    (folder / "corral.toml").write_text(
        f"[pool]\nmemory_budget = {{ CPU = {budget} }}\n{tables}preload = true\n"
        '[models.gone]\nsource = "./gone.gguf"\n'
    )
    return folder / "corral.toml"


def test_a_plan_for_the_pool_says_who_stays_and_why(pool):
    result = corral("plan", "--config", pool)
    assert re.search(r"^a\n.*resident +It fits beside c\.", result.stdout, re.DOTALL | re.MULTILINE)
    assert re.search(r"resident +It does not fit well beside c, a, so they take", result.stdout)
    assert re.search(r"context +It is the longest that fits .* kept for a\.", result.stdout)
    assert re.search(r"CPU +[\d.]+ MiB +[\d.]+ MiB +c, a\n", result.stdout)
    assert result.returncode == 1 and re.match(r"error: gone: .*gone\.gguf", result.stderr)


def test_a_plan_as_json(pool):
    plan = json.loads(corral("plan", "--config", pool, "--json").stdout)
    c, a, b, gone = plan["models"]
    assert [each["resident"] for each in (c, a, b, gone)] == [True, True, False, False]
    assert min(c["context"], a["context"]) > 32768 and "gone.gguf" in gone["error"]
    assert sum(use["bytes"] for use in c["memory"] + a["memory"]) <= plan["available"]["CPU"]
    assert a["reasons"].keys() == {"resident", "layers", "context", "cache", "sequences", "batch"}


def test_a_truncated_file_is_one_line_of_error(tmp_path):
    path = write_tiny_model(tmp_path / "cut.gguf")
    path.write_bytes(path.read_bytes()[:-1000])
    result = corral("plan", path)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*cut\.gguf.* truncated.*\n", result.stderr)
