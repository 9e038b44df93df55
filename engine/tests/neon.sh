#!/bin/sh
# Cross-compiles the kernels' tests for 64-bit Arm and runs them under qemu. The argument is the build folder.
set -eu
engine=$(dirname "$0")/..
build=$1

case $(uname -m) in aarch64 | arm64)
  echo "test-neon: this machine runs NEON itself, in test-engine"
  exit 0
  ;;
esac

have_tools() { command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null; }
can_install() { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }

if ! have_tools && can_install; then
  echo "test-neon: installing g++-aarch64-linux-gnu and qemu-user"
  export DEBIAN_FRONTEND=noninteractive
  flock /etc/apt apt-get update -qq || true  # another test target may be installing too
  flock /etc/apt apt-get install -qq -y --no-install-recommends g++-aarch64-linux-gnu qemu-user >/dev/null || true
fi
if ! have_tools; then
  echo "test-neon: SKIPPED, so the NEON kernels are untested. It needs the packages g++-aarch64-linux-gnu and qemu-user." >&2
  if [ "${CI:-}" = true ] && can_install; then exit 1; fi
  exit 0
fi

cmake -S "$engine" -B "$build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DFIRSTFAULT_TESTS=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64
cmake --build "$build" --target scan_test clip_test aggregate_test
ctest --test-dir "$build" --label-regex kernels --no-tests=error --output-on-failure -j 2
