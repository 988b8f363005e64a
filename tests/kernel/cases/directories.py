"""Snapshots of directories, and quotas on them."""

import time

from harness.checks import expect, until
from harness.client import Client, python_command
from harness.cluster import Cluster
from harness.lab import MIB, Lab

READ_ONLY = "Read-only file system"
OVER_QUOTA = "Disk quota exceeded"


def case_snapshot_and_quota(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    client.run("truncate -s 5M /run/a /run/b")
    client.run("mkdir -p set/sub && put a set/f && ln set/f set/sub/link && ln -s ../f set/sub/symlink")
    client.run("setfattr -n user.x -v y set/f && chmod 640 set/f && touch -d 2020-01-01 set/f set/sub")
    describe = "find . -mindepth 1 ! -name open -printf '%p %y %m %n %s %T@ %l\\n' | sort && getfattr -d f"
    before = client.run(f"(cd set && {describe})")
    with client.holding("set/open", "b"):
        cluster.ask("snapshot", "create", "/set", "v1")
    client.run("put b set/f && rm -r set/f set/sub && echo -n end | cat /run/b - | cmp - set/open")

    client.prints("echo $(ls -A set) $(ls set/.snapshot)", "open v1")
    client.prints(f"(cd set/.snapshot/v1 && {describe})", before)
    client.run("cd set/.snapshot/v1 && same sub/symlink /run/a && cmp open /run/b && [ sub/link -ef f ]")
    for change in ("touch new", "echo >>f", "chmod 0 f", "rm -f f", "mv f g", "ln f /mnt/g", "mkdir ../v2"):
        client.fails(change, READ_ONLY)
    client.run("cp --reflink=always f /mnt/back && cd -P ../.. && rm open && cd /mnt && cmp back /run/a && rm back")
    client.fails("rmdir set", "not empty")

    cluster.ask("quota", "set", "/set", "--bytes", "8MiB", "--files", "8")
    cluster.ask("snapshot", "clone", "/set", "v1", "/clone")
    client.run("put b clone/sub/link && cold && cmp clone/f /run/b")
    client.run("cmp set/.snapshot/v1/f /run/a && mkdir set/sub && put a set/sub/first")
    client.prints("df --output=size,used,itotal,iused -BM set/sub | tail -1 | xargs", "8M 5M 8 2")
    client.fails("dd if=/dev/zero of=set/big bs=1M count=24 conv=fsync", OVER_QUOTA)
    used = cluster.ask("du", "/set")["bytes"]
    lab.report(f"a quota of 8 MiB held {used / MIB:.1f} MiB")
    assert 8 * MIB <= used <= 20 * MIB, f"{used} bytes are used"
    client.run("ln set/big big")
    expect(cluster.ask("du", "/set")["bytes"], used, "bytes after a hard link from outside")
    client.fails("dd if=/dev/zero of=big bs=1M count=1 seek=30 conv=fsync,notrunc", OVER_QUOTA)
    client.run("rm big")
    client.fails("mv clone set/", OVER_QUOTA)
    client.run("put b set/sub/first && same set/sub/first /run/b && rm set/big && head -c 99 /run/a >set/small")
    client.fails("touch set/{1..6}", OVER_QUOTA)

    cluster.ask("snapshot", "delete", "/set", "v1")
    cluster.ask("fsck")
    client.run("rm -r set clone")
    until(lambda: all(node["used_bytes"] == 0 for node in cluster.ask("status")["nodes"]), "all space is free")


def case_snapshots_under_a_writer(lab: Lab) -> None:
    """The writer never syncs, so a fence that it met unannounced would lose data without an error."""
    cluster = Cluster(lab, copies=2).start()
    client = Client(lab).mount()
    writer = """
data, number = open("/run/a", "rb").read(5 << 20), 0
while not os.path.exists("/run/stop"):
    with open("set/partial", "wb") as file:
        file.write(data)
    os.rename("set/partial", f"set/{number}")
    number += 1"""
    client.run("mkdir set && head -c 5M /run/a >/run/model")
    with client.background(python_command(writer)):
        client.run("until [ -e set/0 ] || ! kill -0 $!; do sleep 0.2; done")
        for number in range(8):
            time.sleep(0.7)
            cluster.ask("snapshot", "create", "/set", f"v{number}")
    client.run("cold && ls set/[0-9]* set/.snapshot/v[37]/[0-9]* | xargs -n1 cmp /run/model")
    cluster.expect_nothing_proxied()


def case_writers_at_a_quota(lab: Lab) -> None:
    cluster = Cluster(lab)
    cluster.mds.config["mds"]["policies"][0]["stripe"] = "1GiB"
    cluster.start()
    client = Client(lab).mount()
    client.run("mkdir q")
    cluster.ask("quota", "set", "/q", "--bytes", "8MiB")
    client.run("echo small >q/small")
    client.fails("fallocate -l 9M q/reserved", OVER_QUOTA)

    for flags in ("oflag=direct", "conv=fsync"):
        client.fails(f"dd if=/dev/zero of=q/one bs=1M count=900 {flags}", OVER_QUOTA)
        lab.report(f"one segment, {flags}: a quota of 8 MiB held {cluster.ask('du', '/q')['bytes'] / MIB:.1f} MiB")
        client.fails("echo more >>q/small && sync q/small", OVER_QUOTA)
        client.fails("cp /run/a q/copy", OVER_QUOTA)
        client.run("echo SMALL | dd of=q/small conv=notrunc,fsync && rm q/one q/copy")
    client.prints("cold && cat q/small", "SMALL")

    client.unmount()
    client.mount(path="/q")
    client.prints("df --output=size -BM /mnt | tail -1 | xargs", "8M")
    expect(cluster.ask("quota", "list")["quotas"][0]["files"], 2, "files under the quota")
