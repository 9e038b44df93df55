"""Runs a command where nothing but loopback can be reached, or else does not run it.

Ray asks cloud providers' metadata addresses where it is as it starts, and Flower sends telemetry and looks for updates,
so the tests start them only through this: by `wrapped`, or as `python offline.py COMMAND...`.
The command also gets process ids of its own, so that none of Ray's daemons outlives it.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNAVAILABLE = 77
_MARK = "ONLY_LOOPBACK"
_SET_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49


def wrapped(command):
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    apart = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*apart, sys.executable, __file__, os.readlink("/proc/self/ns/net"), *command]


def is_available():
    if sys.platform != "linux" or not shutil.which("unshare"):
        return False
    return subprocess.run(wrapped(["true"]), capture_output=True).returncode == 0


def is_inside():
    """Return whether this process was started through this file, and has no route but loopback's."""
    return _MARK in os.environ and _has_only_loopback()


def _has_only_loopback():
    return all(route.split()[0] == "lo" for route in Path("/proc/net/route").read_text().splitlines()[1:])


def _inside(outer_network, command):
    if os.readlink("/proc/self/ns/net") == outer_network:
        return UNAVAILABLE
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))
    if not _has_only_loopback():
        return UNAVAILABLE
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with this, Ray does not even ask
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "FLWR_"))}
        settings = {_MARK: "1", "HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        settings |= {
            "RAY_worker_niceness": "0",  # else the other tests starve its workers
            "RAY_enable_worker_prestart": "0",  # each idle worker would cost a second
            "RAY_prestart_worker_first_driver": "0",
            "FLWR_HOME": os.path.join(home, ".flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        # Flower and Ray import TensorFlow wherever they find it, which takes each of their processes ten seconds.
        Path(home, "tensorflow.py").write_text("raise ModuleNotFoundError('kept out', name='tensorflow')")
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))
        return subprocess.run(command, env={**inherited, **settings}).returncode


if __name__ == "__main__":
    if not sys.argv[1].startswith("net:["):
        os.execvp("unshare", wrapped(sys.argv[1:]))
    sys.exit(_inside(sys.argv[1], sys.argv[2:]))
