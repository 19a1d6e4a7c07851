#!/usr/bin/env bash
# Runs the tests that need neither torch nor JAX, on the oldest Python and the lowest version of each dependency that
# pyproject.toml allows.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=${UV:-uv}
venv=build/lowest
PYENV_VERSION=3.12 "$uv" venv --quiet --clear --python 3.12 $venv
"$uv" pip compile --quiet --python $venv --resolution lowest-direct --only-binary :all: --no-deps --extra data \
    pyproject.toml > $venv/lowest.txt
"$uv" pip install --quiet --python $venv --constraints $venv/lowest.txt \
    -e '.[data,mujoco]' pytest pytest-xdist hypothesis minari
# Minari's own writer needs a newer pyarrow than reading does.
$venv/bin/pytest -n 2 -k "not (minari and (arrow or parquet))" tests/test_{reading,formats,time,boundaries,command,replay,stats,planners,controls,comparability}.py
