#!/usr/bin/env bash
# Run a command with a Docker engine: the user's own, or else a private one that ends with the command.
# Usage: with_docker.sh FOLDER COMMAND...
#
# The private engine is unpacked from Debian's packages into FOLDER, where it also keeps its images.
# It has its own network, mounts and processes, so it changes nothing outside and can pull nothing.
set -euo pipefail

fail() {
  echo "$*" >&2
  exit 1
}

folder=$(realpath -m "$1")
shift
root=$folder/root

unpack() {
  local packages=(docker.io containerd runc tini iptables iproute2 libip4tc2 libip6tc2 libxtables12
    libnftnl11 libmnl0 libnetfilter-conntrack3 libnfnetlink0 libdevmapper1.02.1 libseccomp2 libbpf1 libelf1)
  mkdir -p "$folder"/{bin,packages/lists/partial}
  local apt=(-qq -o "Dir::State::Lists=$folder/packages/lists" -o "Dir::Cache=$folder/packages" -o APT::Sandbox::User=root)
  (cd "$folder/packages" && apt-get "${apt[@]}" update && apt-get "${apt[@]}" download "${packages[@]}") ||
    fail "apt could not download the Debian 12 packages that a private Docker engine needs. Start a Docker engine of your own."
  for package in "$folder"/packages/*.deb; do dpkg-deb --extract "$package" "$root"; done
  ln -sf "$root/usr/sbin/xtables-nft-multi" "$folder/bin/iptables"
  ln -sf "$root/usr/bin/tini-static" "$folder/bin/docker-init"
}

if [[ -z ${IN_PRIVATE_NAMESPACES:-} ]]; then
  if docker info >/dev/null 2>&1; then
    exec "$@"
  fi
  [[ $EUID == 0 ]] || fail 'No Docker engine answers. Start one, or run this as root for a private one.'
  [[ -L $folder/bin/docker-init ]] || unpack
  IN_PRIVATE_NAMESPACES=1 exec unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0" "$folder" "$@"
fi

libraries=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu
export PATH=$folder/bin:$root/usr/sbin:$root/usr/bin:$root/sbin:$root/bin:$PATH
export DOCKER_HOST=unix:///run/docker.sock
unset DOCKER_CONTEXT
mount -t tmpfs tmpfs /run
LD_LIBRARY_PATH=$libraries ip link set lo up
echo '{}' >"$folder/daemon.json"
LD_LIBRARY_PATH=$libraries XTABLES_LIBDIR=$root/usr/lib/x86_64-linux-gnu/xtables \
  dockerd --config-file "$folder/daemon.json" --data-root "$folder/data" >"$folder/dockerd.log" 2>&1 &
engine=$!
trap 'kill "$engine" 2>/dev/null; wait' EXIT
until docker info >/dev/null 2>&1; do
  kill -0 "$engine" 2>/dev/null || fail "The private Docker engine did not start. See $folder/dockerd.log."
  sleep 1
done
"$@"
