"""Files whose only copy is in a bucket."""

import signal

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import Cluster
from harness.lab import MIB, Lab
from harness.s3 import ENDPOINT, S3, TLS_ENDPOINT


def start(lab: Lab, endpoint: str = ENDPOINT) -> tuple[S3, Cluster]:
    """What is below /cold goes to the bucket. The segments below /cold/wide take several parts."""
    s3, cluster = S3(lab), Cluster(lab, data_servers=2)
    mds = cluster.mds.config["mds"]
    mds["buckets"] = {"archive": {"url": f"s3://{s3.bucket}/fanfs", "endpoint": endpoint}}
    mds["policies"] += [{"path": "/cold", "tier": "archive"}, {"path": "/cold/wide", "stripe": "64MiB"}]
    return s3, cluster.start()


def await_archived(cluster: Cluster, *paths: str) -> None:
    def tiers() -> set[str]:
        return {copy["tier"] for path in paths for segment in cluster.segments(path) for copy in segment["copies"]}

    cluster.settle()
    until(lambda: tiers() == {"archive"}, f"only the bucket holds {paths}")


def remote_bytes(cluster: Cluster, op: str) -> int:
    return sum(node.metric("fanfs_ds_remote_bytes_total", op=op) for node in cluster.data_servers)


def await_jukebox(cluster: Cluster) -> None:
    nodes = cluster.data_servers
    until(lambda: any(node.metric("fanfs_ds_calls_total", status="jukebox") for node in nodes), "a READ is put off")


def case_archived_files(lab: Lab) -> None:
    s3, cluster = start(lab, TLS_ENDPOINT)
    client = Client(lab).mount()
    sparse = "put a $f bs=1000 count=5 && put b $f bs=1000 seek=6290 count=7 && truncate -s 9000001 $f"
    client.run(f"mkdir -p cold/wide && put a cold/wide/f && for f in cold/sparse /run/sparse; do {sparse}; done")
    client.run("for f in cold/changed /run/changed; do put b $f count=6; done")
    await_archived(cluster, "/cold/wide/f", "/cold/sparse", "/cold/changed")

    before = remote_bytes(cluster, "read")
    client.run("cold && same cold/wide/f /run/a")
    expect((remote_bytes(cluster, "read") - before) // MIB, 16, "MiB downloaded for two reads and a cached copy")
    client.run("same cold/sparse /run/sparse")
    for change in "put a $f bs=1000 seek=2000 count=300", "truncate -s 5000001 $f":
        client.run(f"for f in cold/changed /run/changed; do {change}; done && same cold/changed /run/changed")
    cluster.expect_nothing_proxied()

    client.run("rm -r cold")
    until(lambda: not s3.keys(), "the keys are deleted")


def case_archived_files_without_layouts(lab: Lab) -> None:
    s3, cluster = start(lab)
    client = Client(lab)
    client.forget_layouts()
    client.mount().run("mkdir cold && put a cold/f && put b cold/g && put b /run/g")
    await_archived(cluster, "/cold/f", "/cold/g")

    # For longer than a data server holds a READ.
    s3.process.send_signal(signal.SIGSTOP)
    with client.background("cold && same cold/f /run/a"):
        await_jukebox(cluster)
        s3.process.send_signal(signal.SIGCONT)
    client.run("for f in cold/g /run/g; do put a $f bs=1000 seek=2000 count=300; echo end >>$f; done")
    await_archived(cluster, "/cold/g")
    client.run("cp cold/g copy && same copy /run/g && same cold/g /run/g")


def case_a_bucket_stops_or_is_damaged(lab: Lab) -> None:
    s3, cluster = start(lab)
    client = Client(lab).mount()
    client.run("mkdir cold && put b cold/damaged count=1 && put b cold/missing count=1")
    await_archived(cluster, "/cold/damaged", "/cold/missing")
    damaged, missing = sorted(s3.keys())
    client.run("put a cold/f && put b warm")
    await_archived(cluster, "/cold/f")

    s3.process.send_signal(signal.SIGSTOP)
    with client.background("cold && cmp cold/f /run/a"):
        await_jukebox(cluster)
        client.run("direct warm | cmp - /run/b && put a warm && direct warm | cmp - /run/a")
        client.run("rm warm && put b cold/new && kill -0 $!")
        s3.process.send_signal(signal.SIGCONT)
    await_archived(cluster, "/cold/new")

    stored = bytearray(s3.get(damaged))
    stored[len(stored) // 2] ^= 1
    s3.put(damaged, bytes(stored))
    s3.request("DELETE", f"/{missing}")
    client.run("cold")
    for name in "damaged", "missing":
        client.fails(f"cat cold/{name} >/dev/null", "Input/output error")
        client.fails(f"direct cold/{name} >/dev/null", "Input/output error")
    assert cluster.ask("status")["health"] != "ok", "status shows no loss"
    client.run("same cold/new /run/b && rm -r cold")
    until(lambda: not s3.keys(), "the keys are deleted")
    cluster.await_health("ok")


def case_servers_crash_while_archiving(lab: Lab) -> None:
    s3, cluster = start(lab)
    client = Client(lab).mount()
    five = "cat /run/a /run/b /run/a /run/b /run/a"

    s3.process.send_signal(signal.SIGSTOP)
    client.run(f"mkdir -p cold/wide && {five} >cold/wide/f && put a cold/g && put b cold/doomed")
    cluster.await_sealed("/cold/wide/f")
    client.run("rm cold/doomed")
    s3.process.send_signal(signal.SIGCONT)
    until(lambda: remote_bytes(cluster, "write"), "uploads have begun")
    cluster.crash()
    cluster.start()
    await_archived(cluster, "/cold/wide/f", "/cold/g")
    until(lambda: len(s3.keys()) == 2 + 8, "there is one key for each segment")

    client.run("cold && cp --reflink=always cold/g clone && cp --reflink=never --sparse=always cold/g copy")
    client.run(f"direct cold/wide/f | cmp - <({five}) && rm -r cold && same clone /run/a && same copy /run/a")
    client.run("rm clone")
    until(lambda: not s3.keys(), "the keys are deleted")
