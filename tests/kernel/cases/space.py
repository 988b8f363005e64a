"""Space comes back, and running out of it is an error that `rm` mends."""

import shutil

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import Cluster
from harness.lab import MIB, Lab

NO_SPACE = "No space left on device"


def case_deleted_data_is_freed(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()

    def await_segments(sample: str, count: int) -> None:
        until(lambda: sorted(cluster.objects(sample)) == list(range(count)), f"{count} segments of {sample} remain")

    client.run("put a f && ln f link && rm f && put b g")
    expect([len(cluster.objects(sample)) for sample in "ab"], [8, 8], "objects on the drives")
    client.run("truncate -s 5M g")
    await_segments("b", 2)
    client.run("same link /run/a && mv g link")
    await_segments("a", 0)

    # The data servers miss the removal, and the metadata server crashes before it can tell them.
    client.run("put a f")
    cluster.await_sealed("/f")
    cluster.crash(*cluster.data_servers)
    client.run("rm f link")
    cluster.crash(cluster.mds)
    cluster.start()
    await_segments("a", 0)
    await_segments("b", 0)
    until(lambda: all(node["used_bytes"] == 0 for node in cluster.ask("status")["nodes"]), "status shows no use")


def case_full_drive(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1)
    lab.mount_disk(cluster.data_servers[0].directory, 256)
    cluster.start()
    client = Client(lab).mount()

    client.run("put a kept")
    client.fails("dd if=/dev/zero of=big bs=1M count=300 conv=fsync", NO_SPACE)
    client.run("same kept /run/a")
    cluster.restart()
    client.run("rm big")
    until(lambda: client.attempt("put b new")[0] == 0, "writes work again")
    client.run("same new /run/b && same kept /run/a")


def case_full_metadata_disk(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1)
    disk = cluster.mds.directory
    lab.mount_disk(disk, 256)
    cluster.mds.config["mds"]["store"] = str(disk / "store")
    cluster.start()
    client = Client(lab).mount()
    client.run("put a kept && put b doomed")

    lab.shell(f"fallocate -l {shutil.disk_usage(disk).free - 8 * MIB} {disk}/filler")
    until(lambda: client.attempt("mktemp -p .")[0] != 0, "creates are refused")
    client.fails("touch new", NO_SPACE)
    client.fails("mkdir new", NO_SPACE)
    client.run("same kept /run/a && rm doomed")
    until(lambda: not cluster.objects("b"), "the removed file's data is freed")

    (disk / "filler").unlink()
    until(lambda: client.attempt("touch new")[0] == 0, "creates work again")
    cluster.crash()
    cluster.start()
    client.prints("cold && same kept /run/a && ls | grep -v ^tmp | xargs", "kept new")
