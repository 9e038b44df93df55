#!/usr/bin/env bash
# versions.sh PYTHON-TORCH [PYTEST ARGUMENTS]: builds firstfault for that pair, as in 3.10-2.4.0, and tests it there.
set -euo pipefail
cd "$(dirname "$0")/../../.."
pair=$1
shift
version=${pair%-*} torch=${pair#*-} home=build/versions/$pair

if [ ! -e "$home/.ready" ]; then
  python=python$version
  if ! "$python" -c "" 2>/dev/null; then
    command -v micromamba >/dev/null || { echo "this needs $python or micromamba on PATH" >&2; exit 1; }
    python=build/versions/python-$version/bin/python
    [ -x "$python" ] || micromamba create --yes --quiet --prefix "$PWD/${python%/bin/*}" -c conda-forge "python=$version"
  fi
  pins=()
  [ "$version" != 3.10 ] || pins=(-r tests/e2e/release/requirements-oldest.txt)
  uv venv --quiet --allow-existing --python "$python" "$home"
  uv pip install --quiet --python "$home" "torch==$torch" "${pins[@]}" \
    "nanobind<4" "scikit-build-core>=1.2" numpy pytest pytest-xdist scikit-learn setuptools
  touch "$home/.ready"
fi
uv pip install --quiet --python "$home" --no-build-isolation --config-settings="build-dir=build/python-$version" \
  --config-settings="cmake.define.FIRSTFAULT_ENGINE=$PWD/build/installed" --reinstall-package firstfault --editable .
OMP_NUM_THREADS=1 "$home/bin/python" -m pytest -q "$@"
