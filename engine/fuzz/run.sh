#!/bin/sh
# Builds the fuzzers in the folder $1, and runs each for $2 seconds. Further arguments choose some by name.
# The corpus stays there for the next run, and so does an input that fails: give it to its fuzzer to repeat the failure.
set -eu
here=$(dirname "$0") build=$1 seconds=$2
shift 2
clang=${CLANG:-$(command -v clang++ || ls /usr/bin/clang++-[0-9]* 2>/dev/null | sort -V | tail -n 1)}
if [ -z "$clang" ]; then
  echo "Fuzzing needs Clang 16 or later, with libFuzzer. On Debian: apt-get install clang-19 libclang-rt-19-dev" >&2
  exit 2
fi
cmake -S "$here/.." -B "$build" -G Ninja -DCMAKE_CXX_COMPILER="$clang" -DFIRSTFAULT_FUZZ=ON \
  -DFIRSTFAULT_SANITIZE=address,undefined --log-level=WARNING
cmake --build "$build" --target fuzzers -j "${JOBS:-1}"

[ $# -gt 0 ] || set -- $(basename -s _fuzzer "$build"/fuzz/*_fuzzer)
for name; do
  corpus=$build/corpus/$name log=$build/$name.log
  mkdir -p "$corpus"
  FIRSTFAULT_CORPUS=$corpus "$build/fuzz/${name}_fuzzer" -max_total_time="$seconds" -max_len=8192 -timeout=10 \
    -artifact_prefix="$build/$name-" "$corpus" >"$log" 2>&1 || { tail -n 60 "$log"; exit 1; }
  echo "$name: $(tail -n 1 "$log")"
done
