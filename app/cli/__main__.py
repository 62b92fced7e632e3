"""Lets `python -m app.cli` run the `corral` command."""

from app.cli.main import main

main()
