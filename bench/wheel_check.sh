#!/usr/bin/env bash
# Installs the built wheel into a new environment, and runs the demo in an empty folder.
# Arguments are overrides for the demo.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/env"
"$scratch/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$scratch" "$root"
"$scratch/env/bin/pip" install --quiet --no-compile -c "$root/constraints.txt" "$scratch"/*.whl
mkdir "$scratch/empty"
cd "$scratch/empty"
"$scratch/env/bin/disrouter" run experiment=demo "$@"
"$scratch/env/bin/disrouter" report
