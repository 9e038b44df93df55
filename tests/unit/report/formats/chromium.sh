#!/bin/sh
# Installs the browser in which the HTML pages are tested, where that can be done without asking.
set -eu

have_browser() { command -v chromium >/dev/null; }
can_install() { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }

if ! have_browser && can_install; then
  echo "suite-unit: installing chromium"
  export DEBIAN_FRONTEND=noninteractive
  flock /etc/apt apt-get update -qq || true  # another test target may be installing too
  flock /etc/apt apt-get install -qq -y --no-install-recommends chromium fonts-liberation >/dev/null || true
fi
if ! have_browser; then
  echo "suite-unit: the tests in a browser will be SKIPPED. They need the package chromium." >&2
  if [ "${CI:-}" = true ] && can_install; then exit 1; fi
fi
