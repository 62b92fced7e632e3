#!/bin/sh
# Installs the compiled wheel and Corral, at the locked versions, into a new virtual environment.
set -eu

python3 -m venv "$1"
"$1/bin/pip" install --no-cache-dir --constraint requirements.lock wheels/*.whl .
