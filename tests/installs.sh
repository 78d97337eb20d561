#!/usr/bin/env bash
# Installs the committed package as a user would, outside the checkout, and runs the demo: `make installs`.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$repository" source

for python in "$@"; do
  "$python" -m venv --clear env
  env/bin/pip wheel -q --no-deps -w wheels ./source
  for origin in wheels/*.whl "git+file://$repository"; do
    echo "$("$python" --version), from $origin"
    env/bin/pip uninstall -q -y keras-gated 2>/dev/null
    env/bin/pip install -q "$origin"
    env/bin/keras-gated demo
    env/bin/gated-serving inspect demo-output/vowels.onnx
  done
done
