#!/usr/bin/env bash
# Put the programs that `make test-deploy` runs into FOLDER/bin. Needs no root. Usage: install_tools.sh FOLDER
set -euo pipefail

fail() {
  echo "$*" >&2
  exit 1
}

conda=$(command -v micromamba || command -v mamba || command -v conda) ||
  fail 'Compose, Helm and nginx come from conda-forge, so install micromamba, mamba or conda first.'
command -v apt-get >/dev/null ||
  fail "Prometheus comes from the system's packages, so run this on Debian or Ubuntu."

tools=$(realpath -m "$1")
mkdir -p "$tools/bin"
rm -rf "$tools"/{conda,debian,python}

echo '[1/3] Installing Compose, Helm, actionlint and nginx.'
nginx=$(grep -oP 'nginx:\K[0-9.]+' deploy/compose/router.yml)
"$conda" create --yes --quiet --prefix "$tools/conda" --override-channels --channel conda-forge \
  'docker-compose=5' 'kubernetes-helm=4' 'actionlint=1' "nginx=$nginx"
ln -sf "$tools"/conda/bin/{docker-compose,helm,actionlint} "$tools/conda/sbin/nginx" "$tools/bin"

# conda-forge's Prometheus has no promtool. The system's is only unpacked, so no service starts.
echo '[2/3] Unpacking Prometheus.'
mkdir -p "$tools"/debian/lists/partial
apt=(-qq -o "Dir::State::Lists=$tools/debian/lists" -o "Dir::Cache=$tools/debian" -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" update
for package in $(apt-cache "${apt[@]}" search --names-only '^(prometheus|promtool)$' | cut -d' ' -f1); do
  (cd "$tools/debian" && apt-get "${apt[@]}" download "$package" && dpkg-deb --extract "$package"_*.deb .)
done
[[ -x $tools/debian/usr/bin/promtool ]] ||
  fail 'apt offers no Prometheus, so check the network and, on Ubuntu, enable the universe component.'
ln -sf "$tools"/debian/usr/bin/{prometheus,promtool} "$tools/bin"

echo '[3/3] Installing vllm-router and kubernetes-validate.'
router=$(grep -o 'vllm-router==[0-9.]*' deploy/compose/router.yml)
"${PYTHON:-python3}" -m venv "$tools/python"
"$tools/python/bin/pip" install --quiet --disable-pip-version-check "$router" 'kubernetes-validate==1.37.0'
ln -sf "$tools"/python/bin/{vllm-router,kubernetes-validate} "$tools/bin"
