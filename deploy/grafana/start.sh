#!/bin/sh
# Start Grafana with no well-known password. Usage: start.sh COMMAND...
set -eu

if [ -z "${GF_SECURITY_ADMIN_PASSWORD:-}" ]; then
  kept=${GF_PATHS_DATA:-/var/lib/grafana}/admin-password
  [ -s "$kept" ] || (umask 077 && head -c 24 /dev/urandom | base64 >"$kept")
  GF_SECURITY_ADMIN_PASSWORD=$(cat "$kept")
  export GF_SECURITY_ADMIN_PASSWORD
fi

# On loopback, where Prometheus is open too, anyone may view. Changing anything needs the password.
if [ "${GRAFANA_BIND:-}" = 127.0.0.1 ]; then
  export GF_AUTH_ANONYMOUS_ENABLED=true GF_AUTH_ANONYMOUS_ORG_ROLE=Viewer
fi

exec "$@"
