#!/bin/sh
# Builds the engine's tests in the folder $1 with -fsanitize=$2, and runs them.
set -eu
cmake -S "$(dirname "$0")/.." -B "$1" -G Ninja -DFIRSTFAULT_TESTS=ON -DFIRSTFAULT_SANITIZE="$2" --log-level=WARNING
cmake --build "$1" -j "${JOBS:-1}"

# Tests crash their children on purpose, and those signals are for the engine's own handler.
signals=handle_segv=0:handle_sigbus=0:handle_sigfpe=0:use_sigaltstack=0
export ASAN_OPTIONS="$signals:detect_stack_use_after_return=1"
export TSAN_OPTIONS="$signals:halt_on_error=1"
export UBSAN_OPTIONS=print_stacktrace=1
ctest --test-dir "$1" --output-on-failure --timeout 300 -j "${JOBS:-1}"
