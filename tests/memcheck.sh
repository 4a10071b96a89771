#!/usr/bin/env bash
# Runs the built kernel tests on the GPU under compute-sanitizer's memcheck, several at a time.
set -euo pipefail
cd "$(dirname "$0")/../build"
export FLASHT_CACHE_DIR=$PWD/kernel-cache
# The runtime asks the driver whether a thread has a context, and memcheck would count each "no" as an error.
memcheck="compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no"
{
  for suite in cases features ragged masks mods cache plans serving latent mistakes backward tensorized defaults api threads; do echo "$memcheck tests/kernels_$suite"; done
  for suite in cases features ragged masks cache plans serving mistakes backward; do
    echo "FLASHT_TEST_SCHEDULE=family=ampere $memcheck tests/kernels_$suite"
  done
  for part in 0 1 2 3; do
    for suite in softmax properties backward_properties e4m3; do echo "$memcheck tests/kernels_$suite $part 4"; done
  done
} | xargs -P "$(nproc)" -I{} env -S {}
echo "memcheck: clean"
