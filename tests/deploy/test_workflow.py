"""The release workflow passes actionlint."""

import pytest

from tests.deploy.tools import run
from tests.e2e.server import ROOT


@pytest.mark.slow
def test_actionlint_passes():
    run("actionlint", ".github/workflows/release.yml", cwd=ROOT)
