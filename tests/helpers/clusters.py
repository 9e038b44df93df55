"""The run folders of a large job, written by one process through the sessions that real ranks would use."""

import os

from firstfault._base.findings import Finding, Frame
from firstfault._base.settings import Settings
from firstfault._report import live
from firstfault._runtime.session import Session


def generate(folder, hosts, ranks_on_a_host, origin):
    """Every rank but the origin could say only that its gradients were bad, and says so first."""
    settings, folders = Settings(), []
    stack = [Frame("forward", __file__, line) for line in range(1, 21)]
    for host in reversed(range(hosts)):
        folders.append(os.path.join(folder, f"host-{host}"))
        attempt = live.begin(folders[-1], ["torchrun", "train.py"], settings)
        for rank in range(host * ranks_on_a_host, (host + 1) * ranks_on_a_host):
            session = Session(attempt.folder, settings)
            session.record("torch").steps = 1000
            session.fact({"type": "rank", "rank": rank, "world": hosts * ranks_on_a_host})
            finding = Finding("FF0002", "nan", "Gradients are not finite.", "", "observed", 1000, stack=stack, ranks=[])
            if rank == origin:
                finding.code, finding.op, finding.rank, finding.ranks = "FF0102", "log", rank, [rank]
            session.fault(finding, fatal=True)
        attempt.finish({"status": 1})
    return folders
