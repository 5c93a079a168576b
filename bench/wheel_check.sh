#!/usr/bin/env bash
# Builds the wheel, installs it in a new environment, and runs a small demo in an empty folder.
# The dependencies are borrowed from .venv; the source and conf/ are out of reach.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m pip wheel --quiet --no-deps --wheel-dir dist "$root"
"$python" -m venv --without-pip env
"$python" -m pip --python env/bin/python install --quiet --no-deps dist/*.whl
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$packages" > "$(env/bin/python -c "$packages")/dependencies.pth"
env/bin/python -c 'import sys; from disrouter.config import CONF_DIR as d; assert d.is_relative_to(sys.prefix), d'

mkdir -p empty/mine/experiment
cd empty
cat > mine/experiment/brief.yaml <<'YAML'
# @package _global_
defaults: [demo, _self_]
data: {train_size: 4, calibration_size: 4, eval_size: 4}
labels: {samples: 2}
sft: {examples: 16}
rl: {examples: 8}
YAML
../env/bin/disrouter run --config-dir mine experiment=brief
../env/bin/disrouter report
test -s report/report.html
echo "The wheel works."
