"""With two copies, any one data server may fail in any way. Jobs pause, and the cluster heals."""

import signal
import time

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import CLIENTS, STRIPE_BYTES, Cluster
from harness.job import job
from harness.lab import SAMPLE_BYTES, Lab
from harness.machines import Machine

SEGMENTS = SAMPLE_BYTES // STRIPE_BYTES
# Files that arrive whole, and so are bundled. Some then grow, shrink, get a hole or go.
SMALL_FILES = (
    "for size in 1 4096 5000 112640 200000 300000 491520 491521; do "
    "dd if=/run/a of=$size bs=$size count=1 skip=7 status=none || exit; done && "
    "echo more >>5000 && truncate -s 9 200000 && fallocate -p -o 5 -l 9000 300000 && rm 4096"
)


def case_a_data_server_fails(lab: Lab) -> None:
    cluster, machine = Cluster(lab, copies=2), Machine(lab, 1)
    first, victim, _ = cluster.data_servers
    machine.house(victim)
    cluster.start()
    client = Client(lab).mount()

    def heal() -> None:
        cluster.await_health("ok")
        cluster.settle()

    with job(lab, client, "a data server crashes"):
        cluster.crash(victim)
    cluster.start(victim)
    heal()

    with job(lab, client, "a data server hangs"):
        victim.process.send_signal(signal.SIGSTOP)
    victim.process.send_signal(signal.SIGCONT)
    heal()

    identity = victim.directory / "identity"
    with job(lab, client, "a drive fails"):
        identity.rename(lab.home / "identity")
        until(lambda: "has failed" in str(cluster.ask("status")["warnings"]), "the drive has failed")
    (lab.home / "identity").rename(identity)
    cluster.restart(victim)

    client.run("put a f && same f /run/a")
    with job(lab, client, "a data server is cut off"):
        machine.cut_off()
        # Linux 5.10 waits out its own timeouts, which take nearly four minutes.
        status, output = client.attempt("same f /run/a && put b f", seconds=300)
        assert status == 0, output
    machine.reconnect()
    client.run("same f /run/b")
    heal()
    cluster.crash(first)
    client.run("same f /run/b")
    cluster.expect_nothing_proxied()


def case_first_connection_meets_silence(lab: Lab) -> None:
    """No recall frees a client that has never been connected to the node."""
    cluster, machine = Cluster(lab, data_servers=2, copies=2), Machine(lab, 1)
    nearest = cluster.data_servers[0]
    machine.house(nearest)
    nearest.config["ds"]["local_clients"] = [CLIENTS]
    cluster.start()
    client = Client(lab).mount()
    client.run("put a f count=1 && head -c 1M /run/a >/run/model")
    cluster.settle()

    def read_after(silent_seconds: float) -> None:
        client.unmount()
        client.mount().run("stat f")
        machine.cut_off()
        time.sleep(silent_seconds)
        began = time.monotonic()
        client.run("cmp f /run/model")
        lab.report(f"{silent_seconds} s after the cut, a first read took {time.monotonic() - began:.1f} s")
        machine.reconnect()
        cluster.await_health("ok")

    read_after(0)
    read_after(2)


def case_copies_heal_and_move(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=4, copies=2)
    cluster.mds.config["mds"]["rebuild_after"] = "1s"
    rotten, drained, dead, last = cluster.data_servers
    rotten.config["ds"]["local_clients"] = [CLIENTS]
    cluster.start()
    client = Client(lab).mount()
    client.run("put a f && put b g")
    cluster.settle()

    cluster.crash(rotten)
    for path in (rotten.directory / "objects").glob("*/*"):
        with path.open("r+b") as file:
            file.seek(STRIPE_BYTES // 2)
            file.write(b"rot")
    cluster.start(rotten)
    client.run("same f /run/a")
    cluster.ask("scrub")

    with client.background("until [ -e /run/stop ]; do put a g && put b g || exit; done"):
        cluster.ask("drain", drained.name)
        cluster.crash(drained)
    cluster.settle()
    cluster.crash(dead)
    survivors = [{rotten.name, last.name}] * SEGMENTS
    until(lambda: cluster.holders("/f") == cluster.holders("/g") == survivors, "two copies again")
    for node in drained, dead:
        cluster.ask("remove", node.name)
    cluster.ask("fsck")
    expect(cluster.ask("status")["health"], "ok", "health")

    cluster.crash(last)
    client.run("same f /run/a && same g /run/b")


def case_a_drive_stalls(lab: Lab) -> None:
    cluster = Cluster(lab)
    slow = cluster.data_servers[-1]
    # New data goes by free space, so all need the same.
    for node in cluster.data_servers:
        lab.mount_disk(node.directory, 1024)
    cluster.start()
    client = Client(lab).mount()
    lab.shell(f"fsfreeze -f {slow.directory}")
    try:
        with client.background("for name in $(seq 4); do put a during$name || exit; done"):
            until(lambda: "has lately stalled" in str(cluster.ask("status")["warnings"]), "status names the drive")
            lab.shell(f"fsfreeze -u {slow.directory}")
    finally:
        lab.shell(f"fsfreeze -u {slow.directory} 2>/dev/null || true")
    client.run("put b after && same after /run/b && for name in during?; do same $name /run/a || exit; done")
    expect(set().union(*cluster.holders("/after")), {"ds1", "ds2"}, "the nodes that get new data")


def case_power_cut(lab: Lab) -> None:
    """Both servers run in a guest, whose kernel loses all that it had not written to its disk."""
    image, host = lab.home / "disk.image", "192.0.2.102"
    lab.shell(f"mkfs.ext4 -q {image} 1G")

    def boot() -> Client:
        server = Client(lab, 2, disk=image)
        serve = f"{lab.program} serve /mnt/fanfs --listen {host} --allow {CLIENTS} >/run/log 2>&1"
        server.run(f"mount /dev/vda /mnt && {{ {serve} & }}")
        server.run("until grep -q 'mount -t nfs' /run/log; do kill -0 $! || exit; sleep 0.2; done")
        return server

    server = boot()
    client = Client(lab).mount(host=host)
    with job(lab, client, "every server loses power, and boots again"):
        client.run("put a f && put b f count=3 && put b f bs=1000 count=7 skip=9000 seek=9000 && cp f /run/model")
        client.run(f"mkdir small /run/small && for at in small /run/small; do (cd $at && {SMALL_FILES}) || exit; done")
        server.cut_power()
        server = boot()
        # A client that waits for an answer would notice only with its next keepalive.
        client.run("stat -f .")
    client.run("same f /run/model && cold && diff -r small /run/small")
