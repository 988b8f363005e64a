"""Rules follow what users do on a stock mount: tags, renames, owners, sizes and reads."""

import json

from harness.checks import expect, until
from harness.client import Client, python_command
from harness.cluster import Cluster
from harness.lab import MIB, Lab

READER = """
import mmap
file, page = os.open("idle/read", os.O_DIRECT), mmap.mmap(-1, 4096)
while not os.path.exists("/run/stop"):
    os.preadv(file, [page], 0)
    time.sleep(0.1)"""


def case_rules_follow_files(lab: Lab) -> None:
    cluster = Cluster(lab)
    rules = cluster.mds.config["mds"]["policies"]
    rules += [
        {"name": "*.pt", "copies": 2},
        {"owner": 7, "copies": 2},
        {"path": "/sized", "min_size": "1MiB", "copies": 2},
        {"tag": "hot", "copies": 3},
        {"path": "/idle", "idle_for": "4s", "copies": 2},
    ]
    cluster.start()
    client = Client(lab).mount()

    def copies(*paths: str) -> list[int]:
        cluster.settle()
        return [len(cluster.holders(path)[0]) for path in paths]

    client.run("mkdir -p set/deep sized idle && head -c 1M /run/a >/run/small")
    client.run("for f in set/deep/f named owned sized/big; do cp /run/small $f; done; echo >sized/little")
    paths = ("/set/deep/f", "/owned", "/sized/big", "/sized/little")
    expect(copies("/named", *paths), [1, 1, 1, 2, 1], "copies as written")
    client.run("setfattr -n user.fanfs.tags -v big,hot set && mv named named.pt && chown 7 owned")
    client.run("truncate -s 9 sized/big")
    expect(copies("/named.pt", *paths), [2, 3, 2, 1, 1], "copies after a rename, a tag, a chown and a truncate")
    policy = cluster.ask("info", "/set/deep/f")["policy"]
    expect(([rule["number"] for rule in policy["rules"]], policy["tags"]), ([1, 5], ["big", "hot"]), "rules and tags")

    proposal = lab.home / "proposal.yaml"
    proposal.write_text(json.dumps({**cluster.mds.config, "mds": {"store": "mds", "policies": rules[:4]}}))
    changes = cluster.ask("policy", "check", str(proposal))["changes"]
    expect(changes, [{"kind": "copies", "from": "3", "to": "1", "files": 1, "bytes": MIB}], "what would change")
    client.run("setfattr -x user.fanfs.tags set")
    expect(copies("/set/deep/f"), [1], "copies without the tag")

    # One open and one layout serve all of these reads, so only the data server sees them.
    client.run("cp /run/small idle/read && cp /run/small idle/left && stat -c '%.9Y %.9Z' idle/* >/run/times")
    with client.background(python_command(READER)):
        until(lambda: copies("/idle/read", "/idle/left") == [1, 2], "only the file that nobody reads is idle")
    until(lambda: copies("/idle/read") == [2], "the other file is idle too")
    client.run("stat --cached=never -c '%.9Y %.9Z' idle/* | cmp - /run/times && cmp idle/read /run/small")
