#!/usr/bin/env bash
# Runs the package's tests with the oldest PyTorch that the docs name, or with the version given. Use `./dev pytorch`.
set -euo pipefail
cd "$(dirname "$0")/.."
oldest=$(sed -n 's/^torch = \["torch>=\(.*\)"\]$/\1/p' pyproject.toml)
if ! grep -qF "PyTorch $oldest or later" docs/python.md; then
  echo "pyproject.toml asks for PyTorch $oldest or later, and docs/python.md does not say so" >&2
  exit 1
fi
version=${1:-$oldest}
venv=$PWD/build/pytorch-$version
if [[ ! -f $venv/installed ]]; then
  echo "Installing PyTorch $version into $venv" >&2
  python3 -m venv "$venv"
  "$venv/bin/pip" install -q --no-cache-dir "torch==$version" numpy pytest >&2
  touch "$venv/installed"
fi
exec "$venv/bin/python" -m pytest -q -p no:cacheprovider \
  tests/python/test_{attention,autograd,cache,compile,e4m3,interfaces,mistakes,mods,serving,shares,tensors}.py \
  tests/python/test_{training,transforms}.py
