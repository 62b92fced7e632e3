import grp
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from app.cli.main import app
from app.core.errors import ConfigError
from tests.e2e.server import PATIENCE, clean_environment


@pytest.fixture
def unit(tmp_path, monkeypatch):
    """Prints the unit in a folder whose name needs every kind of quoting."""
    (folder := tmp_path / 'a "100%h" $HOME').mkdir()
    monkeypatch.chdir(folder)
    for name in (os.environ.keys() - clean_environment().keys()) | {"HF_TOKEN"}:
        monkeypatch.delenv(name, raising=False)
    Path("m.gguf").touch()
    Path("c.toml").write_text("[server]\ndrain_timeout = '5m'\nport = 443\n")

    def unit(*arguments, **variables):
        command = ["service", *arguments]
        return CliRunner().invoke(app, command, env=variables, catch_exceptions=False).stdout

    return unit


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("scope", [[], ["--user"]])
def test_systemd_reads_the_unit_as_it_was_meant(unit, tmp_path, scope):
    path = tmp_path / "corral.service"
    path.write_text(unit("m.gguf", "-c", "c.toml", *scope, CUDA_VISIBLE_DEVICES="0, 1"))

    def verify(**variables):
        env = {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path), **variables}
        command = ["systemd-analyze", *scope, "verify", path]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert "corral.service" not in verify()
    # At this level it prints the unit as it has parsed it. It halves each $$ only at the start.
    parsed = verify(SYSTEMD_LOG_LEVEL="debug")
    line = re.search("Command Line: (.* serve .*)", parsed)[1]
    words = [word.replace("\\$\\$", "$") for word in shlex.split(line)]
    assert words[-3:] == [f"{Path.cwd()}/m.gguf", "--config", f"{Path.cwd()}/c.toml"]
    assert f"WorkingDirectory: {Path.cwd()}\n" in parsed
    assert "Environment: CUDA_VISIBLE_DEVICES=0, 1\n" in parsed
    assert "TimeoutStopSec: 5min 45s" in parsed
    assert re.search(r"ExecReload:\s+Command Line: \S*kill -HUP", parsed)


def test_a_system_unit_gets_the_gpus_groups_that_exist(unit, monkeypatch):
    groups = [grp.struct_group((name, "", 1, [])) for name in ("render", "audio")]
    monkeypatch.setattr(grp, "getgrall", lambda: groups)
    text = unit("-c", "c.toml")
    assert "\nSupplementaryGroups=render\n" in text
    assert "CAP_NET_BIND_SERVICE" in text
    assert not re.search("User=|Groups=|CAP_", unit("-c", "c.toml", "--user"))


def test_a_key_in_the_shell_is_required_but_never_printed(unit):
    text = unit(CORRAL_API_KEY="sk-secret", CORRAL_HUB__TOKEN="hf-secret", CORRAL_HOST="0.0.0.0")
    assert "-secret" not in text
    assert "\nEnvironmentFile=/etc/corral.env\n" in text
    assert "\nEnvironment=CORRAL_HOST=0.0.0.0\n" in text
    assert "\nEnvironmentFile=-/etc/corral.env\n" in unit()


def test_the_proxy_and_the_collector_are_carried_without_their_passwords(unit):
    text = unit(
        https_proxy="http://proxy:3128",
        HTTP_PROXY="http://me:a-secret@proxy:3128",
        OTEL_EXPORTER_OTLP_ENDPOINT="http://collector:4318",
        OTEL_EXPORTER_OTLP_HEADERS="authorization=b-secret",
    )
    assert "\nEnvironment=https_proxy=http://proxy:3128\n" in text
    assert "\nEnvironment=OTEL_EXPORTER_OTLP_ENDPOINT=http://collector:4318\n" in text
    assert "Put HTTP_PROXY and OTEL_EXPORTER_OTLP_HEADERS in" in text
    assert "-secret" not in text


def test_a_config_that_cannot_start_gets_no_unit(unit):
    with pytest.raises(ConfigError, match="Cannot read"):
        unit("--config", "absent.toml")
