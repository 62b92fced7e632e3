"""The `corral` command, in which running replies are paused as soon as a turn ends."""

from unittest import mock

from app.cli.main import main

if __name__ == "__main__":
    with mock.patch("app.pool.demand._LONGEST_GRACE_SECONDS", 0):
        main()
