#!/usr/bin/env bash
# Builds one manylinux wheel, for every supported Python: build-wheel.sh FOLDER
# It needs build, auditwheel and patchelf. The wheel asks for no newer glibc than this machine has.
set -euo pipefail

plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT
python -m build --outdir "$plain" "$(dirname "$0")"
python -m auditwheel repair --wheel-dir "${1:?usage: build-wheel.sh FOLDER}" "$plain"/*.whl
