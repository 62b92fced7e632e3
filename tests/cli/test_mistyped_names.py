import pytest
from typer.testing import CliRunner

from app.cli.main import app
from app.core.errors import SourceError


@pytest.mark.parametrize("command", ["tune", "plan", "pull"])
def test_the_configured_names_are_offered(tmp_path, command):
    config = tmp_path / "corral.toml"
    config.write_text('models.chat.source = "a.gguf"\nmodels.coder.source = "b.gguf"\n')
    with pytest.raises(SourceError, match=r"'caht' is not a file.*Configured models: chat, coder"):
        CliRunner().invoke(app, [command, "caht", "--config", str(config)], catch_exceptions=False)
