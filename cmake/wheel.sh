#!/usr/bin/env bash
# Builds the wheel to publish into the folder given, and checks it. Use `./dev wheel`.
# Zig's compiler links against glibc 2.28 on any machine.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
CC="python -m ziglang cc -target $(uname -m)-linux-gnu.2.28" \
  python -m pip wheel -q --no-deps --no-build-isolation -w "$work" "$(dirname "$0")/.."
auditwheel repair --only-plat --plat "manylinux_2_28_$(uname -m)" -w "$1" "$work"/*.whl
twine check --strict "$1"/flasht-*.whl
