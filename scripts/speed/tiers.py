"""The pause of a checkpoint, with and without drives in the writer's own machine."""

import argparse
import time

from harness.cluster import MDS_HOST
from harness.lab import Lab

from .clusters import running
from .common import finish_bench, print_table, start_bench
from .nodes import NODES_MAX, capped_machines, cluster_on

MEBIBYTES = 256


def checkpoint(lab: Lab, arguments: argparse.Namespace) -> None:
    """Measures a checkpoint. The writer runs on the first machine, and reaches its own data server without crossing its link."""
    machines = capped_machines(lab, NODES_MAX + 7, 5, arguments.mbit)
    rows: list[list[object]] = []
    for write in ("durable", "local"):
        cluster = cluster_on(lab, machines, copies=2)
        cluster.data_servers[0].config["ds"]["tier"] = "gpu"
        cluster.mds.config["mds"]["policies"][0]["write"] = write
        with running(cluster):
            began, options = time.monotonic(), f"--keep run -w checkpoint --size {MEBIBYTES}MiB"
            rate = finish_bench(start_bench(lab.program, MDS_HOST, options, machines[0].wrapper))["checkpoint"].rate
            cluster.settle()
            rows.append([f"`write: {write}`", f"{MEBIBYTES / rate:.1f}", f"{time.monotonic() - began:.1f}"])
    print_table([f"A checkpoint of {MEBIBYTES} MiB", "Pause, s", "Until it has two copies, s"], rows)
