#!/usr/bin/env bash
# versions.sh NAME [PYTEST ARGUMENTS]: tests firstfault in one environment of versions/, after `make install`.
# NAME begins with its Python. NAME.txt has its pins, and NAME.sh the tests that it runs unless others are given.
set -euo pipefail
cd "$(dirname "$0")/../../.."
name=$1
shift
version=${name%%-*} plan=tests/e2e/release/versions/$name home=$PWD/build/versions/$name
[ -f "$plan.txt" ] || { echo "there is no $plan.txt" >&2; exit 2; }

python=python$version
if ! "$python" -c "" 2>/dev/null; then
  python=$PWD/build/versions/python-$version/bin/python
  if [ ! -x "$python" ]; then
    command -v micromamba >/dev/null || { echo "this needs python$version or micromamba on PATH" >&2; exit 1; }
    micromamba create --yes --quiet --prefix "${python%/bin/*}" -c conda-forge "python=$version"
  fi
fi

if ! cmp --silent "$plan.txt" "$home/pins.txt"; then
  uv venv --quiet --clear --python "$python" "$home"
  cp "$plan.txt" "$home/pins.txt"
fi
# The package is used from src/, where each Python's extension has a name of its own.
uv pip install --quiet --python "$home" ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} -r "$plan.txt" \
  pytest scikit-learn setuptools --editable . --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
if [ ! -e ".venv/bin/python$version" ]; then
  build=build/versions/extension-$version
  [ -f "$build/build.ninja" ] || cmake -S . -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING \
    -DPython_EXECUTABLE="$(command -v "$python")" -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)" \
    -DFIRSTFAULT_ENGINE="$PWD/build/installed"
  MAKEFLAGS='' cmake --build "$build" --target _extension -- --quiet
  install "$build"/_extension.*.so src/firstfault/_native
fi

export OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE='' PATH=$home/bin:$PATH
status=0 SECONDS=0
suite() { python -m pytest -q "$@" || status=1; }
offline_suite() { python tests/helpers/offline.py python -m pytest -q "$@" || status=1; } # for Ray and Flower
if [ $# -gt 0 ]; then suite "$@"; else source "$plan.sh"; fi
echo "$name took $SECONDS s, and ended with status $status"
exit $status
