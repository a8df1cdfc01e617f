#!/bin/sh
# Runs one fuzzer, and prints its totals or its finding. usage: run.sh BUILD SECONDS NAME
set -eu
seconds=$2 name=$3
cd "$1"
mkdir -p findings logs

if "tests/fuzz/fuzz_$name" -max_total_time="$seconds" -timeout=20 -max_len=4096 -dict="$name.dict" \
    -artifact_prefix="findings/$name-" "corpus/$name" >"logs/$name" 2>&1; then
    echo "$name: $(grep DONE "logs/$name")"
else
    echo "$name: failed; the input is in $PWD/findings"
    grep -v '^#[0-9]' "logs/$name" | tail -n 80
    exit 1
fi
