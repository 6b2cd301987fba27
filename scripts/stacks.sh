#!/usr/bin/env bash
# Run the tests on other stacks, each in an environment of its own:
#
#     scripts/stacks.sh [oldest | kaggle | colab | newest] [PYTEST ARGUMENTS]
#
# With no name, all four in turn. It needs python3.11 to python3.14 on the PATH.
# Torch from PyPI takes several GB per stack; STACKS_DIR says where the environments go.
set -euo pipefail
cd "$(dirname "$0")/.."

run_stack() {
    local name=$1 python pins
    shift
    case $name in
        oldest) python=python3.11 pins="torch==2.6.* -c scripts/colab.txt" ;;
        kaggle) python=python3.12 pins="torch==2.10.* ipython==7.34.0 ipykernel==6.17.1 ipywidgets==8.1.*" ;;
        colab) python=python3.13 pins="torch==2.11.* -c scripts/colab.txt" ;;
        newest) python=python3.14 pins="--upgrade torch" ;;
        *) echo "no stack is called $name: use oldest, kaggle, colab or newest" >&2; exit 2 ;;
    esac
    local folder=${STACKS_DIR:-.}/.venv-$name
    [ -d "$folder" ] || "$python" -m venv "$folder"
    # shellcheck disable=SC2086
    (set -f; "$folder/bin/python" -m pip install --quiet $pins -e ".[test]")
    "$folder/bin/python" -m pip list 2>/dev/null | grep -E '^(torch|ipython|ipykernel|ipywidgets|pandas) '
    "$folder/bin/python" -m pytest -m "not slow" "$@"
}

if [ $# -gt 0 ]; then
    run_stack "$@"
else
    for name in oldest kaggle colab newest; do run_stack "$name"; done
fi
