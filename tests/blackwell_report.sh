#!/usr/bin/env bash
# Tests, tunes and times the Blackwell family on this machine's GPU. No step's failure or hang stops the next.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
export FLASHT_CACHE_DIR=$PWD/build/kernel-cache

step() {
  echo -e "\n==== ${*:2}"
  timeout --kill-after=10 "$1" "${@:2}" || echo "==== FAILED with status $?"
}

step 10 git describe --always --dirty
step 60 nvidia-smi --query-gpu=name,driver_version,power.limit --format=csv
step 60 build/flasht doctor
if [[ $(build/flasht doctor) != *"can run the blackwell family"* ]]; then
  echo -e "\nThis machine has no GPU that runs the Blackwell family (sm_100 or sm_103)."
  exit 1
fi
for way in forward backward; do step 120 build/flasht run --pass $way --causal --set family=blackwell; done
step 60m ctest --test-dir build -j 4 --output-on-failure -R '^gpu\..*\.blackwell$'
step 30m build/flasht tune --pass forward,backward --head-dim 64,128 --dtype bf16 --shape long --budget 25m -o "$work/table"
step 10 cat "$work/table"
for part in bf16 fp16 backward decode e4m3; do
  step 15m python bench/attention.py --only $part --set family=blackwell --chart "$work/chart.png"
done
echo -e "\nPlease send us blackwell-report.txt."
