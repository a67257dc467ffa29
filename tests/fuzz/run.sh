#!/usr/bin/env bash
# Usage: run.sh [SECONDS [NAME...]], once the preset `fuzz` is configured.
# Runs the fuzzers one at a time. Each keeps its corpus, log and findings in build-fuzz/runs/NAME.
set -euo pipefail
cd "$(dirname "$0")/../.."

exit_with_error() {
  echo "$*" >&2
  exit 2
}

available_names=$(basename -s _fuzz.cc tests/fuzz/*_fuzz.cc | xargs)
seconds=${1:-60}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || exit_with_error "'$seconds' is not a positive number of seconds."
read -ra names <<<"${*:2}"
((${#names[@]})) || read -ra names <<<"$available_names"
for name in "${names[@]}"; do
  [[ -e tests/fuzz/${name}_fuzz.cc ]] || exit_with_error "Unknown fuzzer '$name'. Available: $available_names."
done

cmake --build build-fuzz --target "${names[@]/#/fuzz_}"

export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
TIMEFORMAT='%0R s, of which CPU: %0U s user, %0S s system'
status=0
for name in "${names[@]}"; do
  run_directory=build-fuzz/runs/$name
  python3 tests/fuzz/seeds.py "$name" "$run_directory"
  echo "==> Fuzzing $name for $seconds s"
  if { time "build-fuzz/bin/fuzz_$name" -max_total_time="$seconds" -timeout=20 \
    -entropic_scale_per_exec_time=1 \
    -dict="$run_directory/tokens.dict" -artifact_prefix="$run_directory/" "$run_directory/corpus"; } &>"$run_directory/log"; then
    grep -aE '^#[0-9]+\s+DONE' "$run_directory/log"
    tail -n 1 "$run_directory/log"
  else
    status=1
    grep -av '^#[0-9]' "$run_directory/log" | tail -n 60
    echo "To reproduce the failure, pass that file to build-fuzz/bin/fuzz_$name."
  fi
done
exit $status
