#!/usr/bin/env bash
# Installs the package outside the checkout and runs the demo: from a wheel on the newest and the oldest supported
# Python, and from a git URL on the development version.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=${UV:-uv}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

run_demo() { # Arguments: the Python version, and the requirement to install.
    PYENV_VERSION=$1 "$uv" venv --quiet --clear --python "$1" venv # pyenv hides the versions that are not selected.
    "$uv" pip install --quiet --python venv "$2"
    venv/bin/python --version
    venv/bin/worldprobe demo --out report | grep '^1\. dynamics'
    rm report/report.html
}

"$uv" build --quiet --wheel --out-dir . "$root"
run_demo 3.15 ./worldprobe-*.whl
run_demo 3.12 ./worldprobe-*.whl
run_demo "$(cat "$root/.python-version")" "git+file://$root"
