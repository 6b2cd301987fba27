#!/usr/bin/env bash
# Install into .venv and run the tests. Arguments go to pytest; TORCH picks the release of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet "${TORCH:-torch==2.13.0}" -e ".[test]"
# Hundreds of processes import the package; where none may cache bytecode, each would compile it.
.venv/bin/python -m compileall -q ipy_inplace
# By file, so that each browser test module starts its server once.
exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile "$@"
