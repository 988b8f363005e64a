"""The data server's engines, and servers without privileges."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from harness.checks import expect
from harness.client import Client
from harness.cluster import Cluster, Node
from harness.lab import MIB, Lab

NOBODY = 65534


def has_ring(node: Node) -> bool:
    for descriptor in Path(f"/proc/{node.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "io_uring" in os.readlink(descriptor):
                return True
    return False


def case_both_engines_without_root(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=2)
    # The build directory may be closed to other users.
    program = Path(shutil.copy(lab.program, lab.home))
    os.chown(lab.home / "secret", NOBODY, NOBODY)
    for node in cluster.nodes:
        os.chown(node.directory, NOBODY, NOBODY)
        node.program = program
        node.wrapper = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        node.wrapper += ["prlimit", f"--memlock={MIB}"]
    first, second = cluster.data_servers
    second.config["ds"]["engine"] = "threads"
    cluster.start()
    client = Client(lab).mount()

    client.run("verified_fio randwrite 192k 1 && put a f && truncate -s 5000001 f && user 1000 'cp /run/b g'")
    expect([has_ring(first), has_ring(second)], [True, False], "io_uring in use")
    assert min(first.io_bytes("write"), second.io_bytes("write")) > 16 * MIB, "both engines took writes"
    cluster.expect_nothing_proxied()

    # Each engine reads what the other wrote.
    cluster.crash()
    first.config["ds"]["engine"], second.config["ds"]["engine"] = "threads", "io_uring"
    cluster.start()
    client.run("head -c 5000001 /run/a >/run/model && same f /run/model && same g /run/b")
    client.prints("stat -c %u f g | xargs", "0 1000")
    expect([has_ring(first), has_ring(second)], [False, True], "io_uring in use")
