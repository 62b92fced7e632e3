"""The `corral` command, with scripted workers in place of llama.cpp."""

from functools import partial
from unittest import mock

from app.cli import startup
from app.cli.main import main
from app.main import create_app
from tests.fakes.pool import scripted_pool

if __name__ == "__main__":
    with mock.patch.object(startup, "create_app", partial(create_app, make_pool=scripted_pool)):
        main()
