"""Drives inside the client's own machine: checkpoints that land there, and data that is staged there."""

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import Cluster, Json
from harness.lab import MIB, Lab

FIRST_CLIENT = "192.0.2.101"


def gpu_cluster(lab: Lab, *policies: Json) -> Cluster:
    """ds1 stands for the drives of the first client."""
    cluster = Cluster(lab, copies=2)
    cluster.mds.config["mds"]["policies"] += policies
    cluster.data_servers[0].config["ds"] |= {"tier": "gpu", "local_clients": [FIRST_CLIENT]}
    return cluster


def mebibytes(cluster: Cluster, op: str) -> list[int]:
    return [node.io_bytes(op) // MIB for node in cluster.data_servers]


def case_local_writes_and_staged_reads(lab: Lab) -> None:
    cluster = gpu_cluster(lab, {"path": "/checkpoints", "write": "local"}).start()
    client = Client(lab).mount()
    client.run("mkdir checkpoints && exec 3>checkpoints/f && cat /run/a >&3 && sync checkpoints/f")
    expect(mebibytes(cluster, "write"), [16, 0, 0], "MiB written by the client")
    status = cluster.ask("status")
    expect((status["health"], status["undrained_files"]), ("ok", ["/checkpoints/f"]), "status before the drain")
    client.run("exec 3>&-")
    cluster.ask("wait", "/checkpoints")
    expect(cluster.holders("/checkpoints/f"), [{"ds2", "ds3"}] * 8, "copies after the drain")

    cluster.ask("stage", "/checkpoints", "--nodes", "ds1")
    client.run("same checkpoints/f /run/a")
    expect(mebibytes(cluster, "read"), [32, 0, 0], "MiB read by the client")
    client.run("put b checkpoints/f && same checkpoints/f /run/b")
    until(lambda: cluster.holders("/checkpoints/f") == [{"ds1", "ds2", "ds3"}] * 8, "the new bytes are staged")
    client.run("same checkpoints/f /run/b")
    cluster.ask("unstage", "/")
    until(lambda: cluster.holders("/checkpoints/f") == [{"ds2", "ds3"}] * 8, "the staged copies are gone")
    cluster.expect_nothing_proxied()


def case_wait_ends_under_a_busy_writer(lab: Lab) -> None:
    cluster = gpu_cluster(lab, {"path": "/", "write": "local"}).start()
    client = Client(lab).mount()
    client.run("exec 3>f && cat /run/a >&3 && sync f")
    with client.background("until [ -e /run/stop ]; do put a f oflag=direct; done"):
        cluster.ask("wait", "/f")
        expect(cluster.holders("/f"), [{"ds2", "ds3"}] * 8, "copies under the writer")
    client.run("exec 3>&- && cold && same f /run/a")


def case_a_full_local_drive_evicts_and_spills(lab: Lab) -> None:
    cluster = gpu_cluster(lab, {"path": "/checkpoints", "write": "local"})
    lab.mount_disk(cluster.data_servers[0].directory, 160)
    cluster.start()
    client = Client(lab).mount()
    client.run("mkdir set checkpoints && put a set/old && put b set/new")
    cluster.ask("stage", "/set", "--to", "gpu", "--for", "1h")

    eight = "for n in $(seq 8); do cat /run/a; done"
    client.run(f"{eight} | dd of=checkpoints/f bs=1M iflag=fullblock conv=fsync")
    local, *others = mebibytes(cluster, "write")
    assert local >= 32 and sum(others) >= 32 + 16, f"MiB written to each node: {local}, {others}"
    assert cluster.mds.metric("fanfs_mds_evicted_bytes_total") >= 16 * MIB, "staged copies make room"
    cluster.settle()
    expect(cluster.holders("/checkpoints/f"), [{"ds2", "ds3"}] * 64, "copies after the drain")
    client.run(f"cold && {eight} | cmp - checkpoints/f && same set/old /run/a && same set/new /run/b")
