#!/bin/sh
# Train on what this container's gateway recorded. Usage: train.sh [OPTIONS OF draftgate train]
set -eu

# The first folder that has a recording, or else the usual one. Older recordings are in /cache.
for workload in "${DRAFTGATE_RECORD:-traffic}" traffic "${XDG_CACHE_HOME:-/cache}/traffic" traffic; do
  ls "$workload"/requests-*.jsonl >/dev/null 2>&1 && break
done

exec draftgate train --workload "$workload" --out "$PWD/trained" "$@"
