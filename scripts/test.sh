#!/usr/bin/env bash
# Install into .venv and run the quick tests. Arguments go to pytest, so `-m slow` runs the others.
# TORCH picks the release of torch, and EXTRAS what else is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
# Most installed modules are never imported; the rest are compiled on first use, and cached.
unset PYTHONDONTWRITEBYTECODE
.venv/bin/python -m pip install --quiet --no-compile "${TORCH:-torch==2.13.0}" -e ".[${EXTRAS:-test}]"
# By file, so that each browser test module starts its server once; and in the order of their names,
# since xdist would start the files with few tests last, and those are the slow ones.
exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
    -m "not slow" "$@"
