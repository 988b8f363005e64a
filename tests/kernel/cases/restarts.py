"""Servers die and return. Applications pause, and lose nothing that was acknowledged."""

import shutil
import time

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import MDS_HOST, Cluster, Node
from harness.lab import SAMPLE_BYTES, Lab

# Alternates the contents, so that a write that was lost shows as the other sample.
WRITE_AND_CHECK = """
until [ -e /run/stop ]; do
    for sample in a b; do put $sample f && direct f | cmp - /run/$sample || exit; done
done"""


def case_every_server_crashes(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    writer, reader = Client(lab, 1).mount(), Client(lab, 2).mount()
    writer.run("mkdir d && put a d/old && exec 3<d/old && mv d renamed")

    with writer.holding("log", "b"):
        cluster.crash()
        cluster.start()
        reader.prints("ls | xargs && stat -c %s log", f"log renamed\n{SAMPLE_BYTES}")
        reader.run("same log /run/b")
        writer.run("cold && cmp - /run/a <&3 && exec 3<&-")

    reader.run("cat /run/b <(printf end) | cmp - log && put a new")
    writer.run("ls >/dev/null && same new /run/a")


def case_the_metadata_disk_is_replaced(lab: Lab) -> None:
    """As under systemd, the server first starts on the new, blank disk."""
    cluster = Cluster(lab, copies=2).start()
    holder, other = Client(lab, 1).mount(), Client(lab, 2).mount()
    holder.run("put a old && exec 3<old 4>lock && flock 4 && mkdir d && mv old d/new")

    with holder.holding("log", "b"):
        cluster.crash(cluster.mds)
        shutil.rmtree(cluster.mds.directory)
        cluster.start(cluster.mds)
        holder.run("{ cold && cmp - /run/a <&3 && touch /run/intact; } >/dev/null 2>&1 &")
        # Longer than a new cluster keeps its clients waiting.
        time.sleep(6)
        until(lambda: "fanfs recover" in " ".join(cluster.ask("status")["warnings"]), "status names recover")
        cluster.crash(cluster.mds)
        expect(cluster.ask("recover")["complete"], True, "whether the copy was complete")
        cluster.start(cluster.mds)
        holder.run("wait $! && test -e /run/intact")

    other.run("same d/new /run/a && cat /run/b <(printf end) | cmp - log && ! flock -n lock true && put a after")
    cluster.await_health("ok")
    cluster.ask("fsck")


def case_close_flushes_after_a_restart(lab: Lab) -> None:
    """Linux's close does not retry a refused WRITE, so the old layout has to work until it has noticed."""
    cluster = Cluster(lab).start()
    writer, reader = Client(lab, 1).mount(), Client(lab, 2).mount()
    with writer.holding("f", "a"):
        cluster.crash(cluster.mds)
        cluster.start(cluster.mds)
        cluster.await_health("ok")
    reader.run("cat /run/a <(printf end) | cmp - f")


def await_writes(node: Node) -> None:
    before = node.io_bytes("write")
    until(lambda: node.io_bytes("write") > before, f"{node.name} takes writes")


def case_servers_restart_under_a_writer(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    victim = cluster.data_servers[1]

    with client.background(WRITE_AND_CHECK):
        await_writes(victim)
        cluster.crash(victim)
        cluster.start(victim)

        # This time it stays away until the metadata server has noticed.
        await_writes(victim)
        cluster.crash(victim)
        cluster.await_health("degraded")
        cluster.start(victim)
        cluster.await_health("ok")

    with client.background(WRITE_AND_CHECK):
        await_writes(victim)
        cluster.crash(cluster.mds)
        cluster.start(cluster.mds)

    with client.background(WRITE_AND_CHECK):
        await_writes(victim)
        cluster.restart()

    client.run("same f /run/b")


def case_new_files_avoid_an_absent_server(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    cluster.crash(cluster.data_servers[0])
    cluster.await_health("degraded")
    client.run("put a f && same f /run/a")
    cluster.expect_nothing_proxied()


def case_the_metadata_machine_is_replaced(lab: Lab) -> None:
    """It was a data server too, as after `fanfs init`, and its successor first starts with blank disks."""
    cluster = Cluster(lab, data_servers=2, copies=2)
    drive = lab.home / "own"
    drive.mkdir()
    cluster.mds.config["ds"] = {"listen": f"{MDS_HOST}:2050", "drives": [drive.name]}
    cluster.start()
    client = Client(lab).mount()
    client.run("put a f && exec 3<f")
    cluster.settle()

    cluster.crash(cluster.mds)
    for directory in (cluster.mds.directory, drive):
        shutil.rmtree(directory)
        directory.mkdir()
    cluster.mds.spawn()
    until(lambda: "fanfs recover" in cluster.mds.log.read_text(), "the log names recover")
    time.sleep(6)
    cluster.crash(cluster.mds)
    expect(cluster.ask("recover")["absent_nodes"], ["mds"], "the nodes without drives")
    cluster.mds.spawn()
    client.run("cold && cmp - /run/a <&3")
    cluster.ask("remove", "mds")
    cluster.await_health("ok")
    until(cluster.mds.is_ready, "the new drive has joined")
    client.run("same f /run/a")
