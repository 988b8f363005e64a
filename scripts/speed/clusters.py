"""Clusters for one measurement."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.cluster import MDS_HOST, Cluster, Node
from harness.lab import Lab

from .common import Sample, bench, stop


def new_cluster(lab: Lab, data_servers: int, copies: int = 1) -> Cluster:
    """A cluster with the default settings, where the tests have short ones."""
    cluster = Cluster(lab, data_servers)
    mds = cluster.mds.config["mds"]
    mds |= {"lease": "90s", "policies": [{"path": "/", "copies": copies}]}
    # There are too few privileged ports for a thousand clients on one machine.
    mds["exports"][0]["secure"] = False
    return cluster


@contextmanager
def running(cluster: Cluster) -> Iterator[Cluster]:
    """Runs the cluster during the block, and leaves the lab ready for another."""
    try:
        yield cluster.start()
    finally:
        for node in reversed(cluster.nodes):
            stop(node.process)
            shutil.rmtree(node.directory)


def load(cluster: Cluster, options: str) -> dict[str, Sample]:
    """Runs `fanfs bench` against the cluster. The CPU time is the metadata server's."""
    return bench(cluster.lab.program, MDS_HOST, f"--server-pid {cluster.mds.process.pid} {options}")


def peak_mebibytes(node: Node) -> float:
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
