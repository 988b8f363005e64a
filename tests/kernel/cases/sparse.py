"""Holes, preallocation, clones and copies."""

import itertools

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import Cluster
from harness.lab import MIB, Lab

NO_SPACE = "No space left on device"
# Each name stands for a file on the mount and for its model in /run, and every change is made to both.
TWINS = """
import ctypes, fcntl, random, struct
libc = ctypes.CDLL(None, use_errno=True)
def twins(name):
    return [os.open(directory + name, os.O_CREAT | os.O_RDWR, 0o644) for directory in ("", "/run/model.")]
def fallocate(file, mode, offset, length):
    for one in file:
        assert libc.fallocate(one, mode, ctypes.c_long(offset), ctypes.c_long(length)) == 0, ctypes.get_errno()
def copy(source, offset, target, to, length):
    os.pwrite(target[1], os.pread(source[1], length, offset), to)
    while length:
        done = os.copy_file_range(source[0], target[0], length, offset, to)
        assert done
        offset, to, length = offset + done, to + done, length - done
def clone(source, offset, target, to, length):
    os.pwrite(target[1], os.pread(source[1], length, offset), to)
    FICLONERANGE = 0x4020940D
    fcntl.ioctl(target[0], FICLONERANGE, struct.pack("qQQQ", source[0], offset, length, to))
"""


def object_bytes(cluster: Cluster) -> int:
    """What the objects take on the drives, or -1 if one went while they were counted."""
    try:
        patterns = itertools.product(cluster.data_servers, ["objects/*/*", "bundles/*"])
        paths = (path for node, pattern in patterns for path in node.directory.glob(pattern))
        return sum(path.stat().st_blocks * 512 for path in paths)
    except FileNotFoundError:
        return -1


def await_usage(cluster: Cluster, mebibytes: int) -> None:
    """Waits until each copy takes so much."""
    unit = MIB * cluster.mds.config["mds"]["policies"][0]["copies"]

    def figures() -> set[int]:
        reported = sum(node["used_bytes"] for node in cluster.ask("status")["nodes"])
        return {reported // unit, object_bytes(cluster) // unit}

    until(lambda: figures() == {mebibytes}, f"the drives hold {mebibytes} MiB of each copy, and status says so")


def case_holes(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    client = Client(lab).mount()
    extents = """
file, at = os.open("f", os.O_RDONLY), 0
try:
    while True:
        start = os.lseek(file, at, os.SEEK_DATA)
        at = os.lseek(file, start, os.SEEK_HOLE)
        print(f"{start >> 10}-{at >> 10}", end=" ")
except OSError as error:
    print(error.strerror)"""

    client.run("put a f && cp /run/a /run/model && touch -d 2001-01-01 f")
    client.run("(for f in f /run/model; do fallocate -p -o 3M -l 6M $f && fallocate -p -o 15M -l 9M $f || exit; done)")
    client.run("cold && test $(stat -c %Y f) -gt 1000000000 && truncate -s 1G f")
    expect(client.python(extents), "0-3072 9216-15360 No such device or address", "extents in KiB")
    await_usage(cluster, 9)

    # The journal has these bytes, and must not bring them back.
    client.run("truncate -s 16M f && put b f bs=4k count=1 oflag=direct,sync && fallocate -p -l 5000 f")
    cluster.crash()
    cluster.start()
    client.run("fallocate -p -l 5000 /run/model && same f /run/model")

    client.run("fallocate -o 1M -l 20M f && truncate -s 21M /run/model && same f /run/model")
    await_usage(cluster, 20)
    client.fails("fallocate -l 900T f", NO_SPACE)
    client.prints("cold && stat -c %s f", 21 * MIB)


def case_holes_without_layouts(lab: Lab) -> None:
    Cluster(lab).start()
    client = Client(lab)
    client.forget_layouts()
    client.mount()
    client.run("(for f in f /run/model; do put a $f count=5 && fallocate -p -o 1000 -l 3M $f || exit; done)")
    client.run("same f /run/model && truncate -s 7000001 f /run/model && same f /run/model")


def case_reserved_space_outlasts_a_full_drive(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1)
    lab.mount_disk(cluster.data_servers[0].directory, 256)
    cluster.start()
    client = Client(lab).mount()

    client.run("fallocate -l 16M kept && fallocate -l 5000 small && put b f && cp --reflink=always f clone")
    client.fails("fallocate -l 300M big", NO_SPACE)
    client.fails("dd if=/dev/zero of=big bs=1M count=300 conv=fsync", NO_SPACE)
    client.run("put a kept && same kept /run/a && put a small bs=5000 count=1")
    client.fails("put a small", NO_SPACE)
    client.fails("put a clone", NO_SPACE)
    client.run("same clone /run/b && rm big")
    until(lambda: client.attempt("put a clone")[0] == 0, "writes work again")
    client.run("same clone /run/a && same f /run/b")


def case_clones(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    client = Client(lab).mount()

    client.run("head -c 15000001 /run/a >/run/model && cp /run/model f")
    client.run("cp --reflink=always f g && cp --reflink=always g h")
    expect([node.io_bytes("read") for node in cluster.nodes], [0] * 4, "bytes read by the client")
    await_usage(cluster, 14)

    # The reader has layouts for the shared objects.
    client.run("exec 3<g && cmp g /run/model && cp /run/model /run/changed")
    for change in "put b $f bs=1000 seek=3000 count=1", "fallocate -p -o 5M -l 1000 $f", "truncate -s 9000000 $f":
        client.run(f"(for f in g /run/changed; do {change} || exit; done) && same g /run/changed")
    cluster.crash()
    cluster.start()
    client.run("exec 3<&- && same f /run/model && same h /run/model && same g /run/changed && rm f g")
    await_usage(cluster, 14)
    # The last user writes in place.
    client.run("put b h && same h /run/b && rm h")
    await_usage(cluster, 0)

    # One object ends the one file, and not the other.
    client.run("echo short | tee /run/model >f && cp --reflink=always f g && same g /run/model")
    client.run("cp /run/model /run/changed && truncate -s 3M g /run/changed")
    client.run("same g /run/changed && same f /run/model")


def case_random_changes(lab: Lab) -> None:
    cluster = Cluster(lab)
    cluster.mds.config["mds"]["policies"].append({"path": "/wide", "stripe": "4MiB"})
    cluster.start()
    client = Client(lab).mount()
    client.python(f"""{TWINS}
random.seed(1)
sample, files = open("/run/a", "rb").read(), [twins(name) for name in ("f", "g", "wide")]
def place(unit):
    return random.randrange(4) << 21 if random.random() < 0.6 else random.randrange(8 << 20) // unit * unit
for step in range(300):
    source, target = random.choice(files), random.choice(files)
    kind = random.choice(["write", "write", "truncate", "punch", "allocate", "copy", "clone", "clone"])
    unit = 4096 if kind == "clone" else 1
    offset, to, length = place(unit), place(unit), place(unit) or 4096
    if kind in ("copy", "clone"):
        length = min(length, os.fstat(source[1]).st_size - offset)
        is_ragged = kind == "clone" and length % unit and to + length < os.fstat(target[1]).st_size
        if length > 0 and not is_ragged and (source != target or abs(offset - to) >= length):
            (copy if kind == "copy" else clone)(source, offset, target, to, length)
    elif kind in ("punch", "allocate"):
        fallocate(target, 3 if kind == "punch" else 0, to, length)
    else:
        for one in target:
            os.ftruncate(one, to) if kind == "truncate" else os.pwrite(one, sample[step:][: length // 8], to)
    sizes = [os.fstat(one).st_size for one in target]
    assert sizes[0] == sizes[1], (step, kind, sizes)
    for at in to, max(to + length - 100, 0), place(1):
        assert os.pread(target[0], 200, at) == os.pread(target[1], 200, at), (step, kind, at)""")
    compare = "same f /run/model.f && same g /run/model.g && same wide /run/model.wide"
    client.run(compare)
    cluster.expect_nothing_proxied()
    cluster.crash()
    cluster.start()
    client.run(f"{compare} && rm f g wide")
    await_usage(cluster, 0)
