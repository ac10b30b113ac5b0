#!/usr/bin/env bash
# Build the virtual environment for the CPU trial and the tests. Usage: install.sh FOLDER
set -euo pipefail

venv=$1
python=${PYTHON:-python3}
torch='torch==2.13.0+cpu'
torch_index=https://download.pytorch.org/whl/cpu

fail() {
  echo "$*" >&2
  exit 1
}

elsewhere='install Draftgate beside a vLLM built for this machine (see "Beside your own vLLM" in the README).'
platform=$(uname -sm)
[[ $platform == 'Linux x86_64' ]] ||
  fail "The CPU trial needs Linux on x86-64 and this is $platform, so $elsewhere"
grep -qw avx2 /proc/cpuinfo ||
  fail "The CPU trial needs a processor with AVX2 and this one has none, so $elsewhere"
glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || glibc='no glibc'
[[ $glibc =~ ^glibc\ 2\.([0-9]+) && ${BASH_REMATCH[1]} -ge 28 ]] ||
  fail "The CPU trial needs glibc 2.28 or later and this system has $glibc, so $elsewhere"
version=$("$python" -c 'import platform; print(platform.python_version())' 2>/dev/null) ||
  version='not installed'
[[ $version =~ ^3\.1[1-4]\. ]] ||
  fail "The CPU trial needs Python 3.11 to 3.14 and $python is $version, so name another, as in \`make run PYTHON=python3.11\`."

log=$(mktemp)
trap 'rm -f "$log"' EXIT

pip_install() {
  "$venv/bin/python" -m pip install --no-deps --no-compile --retries 2 --disable-pip-version-check "$@" 2>"$log" |
    sed -u '/^\(Ignoring\|Looking in\|Requirement already\|Collecting\)/d; /^Successfully/s/.*/Done./; s/^Installing collected.*/Unpacking./'
}

explain() {
  if grep -qE 'NewConnectionError|NameResolutionError|ProxyError|ConnectTimeout|ReadTimeout|Connection(Reset)?Error' "$log"; then
    fail "Cannot reach $1, so check the network and any proxy, then run make again."
  elif grep -q 'No space left' "$log"; then
    fail "The disk is full, so free 5 GB for the packages, then run make again."
  fi
  grep -v '^WARNING' "$log" >&2 || true
  fail "The install failed for the reason above. Fix that, then run make again."
}

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  "$python" -m venv --clear "$venv" >/dev/null 2>&1 ||
    fail "$python cannot make a virtual environment in $venv, so install its venv module (python3-venv on Debian and Ubuntu) and check that the folder is writable."
fi

echo '[1/3] Installing the locked packages, vLLM among them. This takes a few minutes.'
pip_install --require-hashes -r requirements/cpu.lock || explain 'the package index'

# Only torch comes from PyTorch's index. As an extra index, it would be asked for every package.
echo "[2/3] Installing $torch."
pip_install "$torch" || pip_install --index-url "$torch_index" "$torch" || explain "$torch_index"

echo '[3/3] Installing Draftgate.'
pip_install --quiet --no-build-isolation --editable . || explain 'the package index'
# Python compiles a module when it is first imported, and a start imports only a third of them.
# If Python may not keep the bytecode, compile them all now, and ignore files that do not compile.
if [[ -n ${PYTHONDONTWRITEBYTECODE:-} ]]; then
  "$venv/bin/python" -W ignore -m compileall -qq -j 0 "$venv"/lib/python*/site-packages || true
fi
