#!/usr/bin/env bash
# Install what suffix decoding needs on vLLM 0.32 and 0.33. Usage: install_suffix.sh PYTHON
#
# A plain `pip install arctic-inference` would download a CUDA build of torch, just for the build.
set -euo pipefail

python=$1
if "$python" -c 'import arctic_inference.suffix_decoding' 2>/dev/null; then
  exit 0
fi
if ! command -v c++ >/dev/null; then
  echo 'Suffix decoding is built from source, so install a C++ compiler (g++), then run make again.' >&2
  exit 1
fi

tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
pip=("$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore)

echo 'Building arctic-inference. This takes about a minute.'
"${pip[@]}" --no-warn-conflicts --target "$tools" wheel ninja cmake nanobind==2.9.2 grpcio-tools
PYTHONPATH=$tools PATH=$tools/bin:$PATH \
  "${pip[@]}" --no-build-isolation --no-deps arctic-inference==0.1.1
