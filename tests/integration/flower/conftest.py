"""Run this suite as `python tests/helpers/offline.py python -m pytest tests/integration/flower`.

Its tests share one Ray cluster, which takes as long to start as most of them take together.
"""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from federating import only_loopback  # noqa: F401
from support import wait_until


@pytest.fixture(scope="session")
def ray_address(only_loopback):  # noqa: F811
    """Start a cluster with two CPUs, which one simulation at a time can use."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=2, object_store_memory=80_000_000, include_dashboard=False, no_monitor=True)
    yield cluster.address
    cluster.shutdown()


class Impatient:
    """Shortens the pause with which Flower's simulation looks for messages, as that is most of a small round."""

    def __init__(self, event):
        self.is_set, self.wait = event.is_set, lambda seconds: event.wait(seconds / 10)


@pytest.fixture(scope="session")
def simulation(ray_address):
    """Return a context manager that runs a real simulation on another thread, and yields its Grid."""
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    @contextlib.contextmanager
    def simulate(client, nodes, workers=1):
        server, grids, done = ServerApp(), queue.Queue(), threading.Event()
        server.main()(lambda grid, context: (grids.put(grid), done.wait()))
        backend = {"init_args": {"address": ray_address}, "client_resources": {"num_cpus": 2 // workers}}
        with ThreadPoolExecutor() as threads:
            running = threads.submit(run_simulation, server, client, nodes, backend_config=backend)
            try:
                wait_until(lambda: running.result() if running.done() else not grids.empty())
                grid = grids.get()
                grid.pull_interval = 0.01
                wait_until(lambda: len(list(grid.get_node_ids())) == nodes)
                yield grid
            finally:
                done.set()
            running.result()

    poll = vce_api.add_messages_to_queue
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vce_api, "add_messages_to_queue", lambda *args: poll(*args[:-1], Impatient(args[-1])))
        yield simulate
