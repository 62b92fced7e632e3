"""What the Makefile runs. Standard library only, since nothing is installed yet."""
