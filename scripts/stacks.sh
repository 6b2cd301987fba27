#!/usr/bin/env bash
# Run the tests on other stacks, each in an environment of its own:
#
#     scripts/stacks.sh [colab | oldest | newest] [PYTEST ARGUMENTS]
#
# With no name, all three in turn. It needs python3.11, python3.12 and python3.13 on the PATH.
# Torch from PyPI takes several GB per stack; STACKS_DIR says where the environments go.
set -euo pipefail
cd "$(dirname "$0")/.."

run_stack() {
    local name=$1 python pins
    shift
    case $name in
        colab) python=python3.13 pins="torch==2.11.* -c scripts/colab.txt" ;;
        oldest) python=python3.11 pins="torch==2.10.* -c scripts/colab.txt" ;;
        newest) python=python3.12 pins="--upgrade torch" ;;
        *) echo "no stack is called $name: use colab, oldest or newest" >&2; exit 2 ;;
    esac
    local folder=${STACKS_DIR:-.}/.venv-$name
    [ -d "$folder" ] || "$python" -m venv "$folder"
    # shellcheck disable=SC2086
    (set -f; "$folder/bin/python" -m pip install --quiet $pins -e ".[test]")
    "$folder/bin/python" -m pip list 2>/dev/null | grep -E '^(torch|ipython|ipykernel|ipywidgets|pandas) '
    "$folder/bin/python" -m pytest "$@"
}

if [ $# -gt 0 ]; then
    run_stack "$@"
else
    for name in colab oldest newest; do run_stack "$name"; done
fi
