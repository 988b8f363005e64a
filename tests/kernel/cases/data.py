"""Where bytes go, and what reads give back."""

from harness.checks import expect
from harness.client import Client
from harness.cluster import Cluster
from harness.lab import MIB, Lab


def case_striping(lab: Lab) -> None:
    cluster = Cluster(lab)
    cluster.mds.config["mds"]["policies"].append({"path": "/wide", "stripe": "8MiB"})
    cluster.start()
    client = Client(lab).mount()

    client.run("verified_fio write 1M 0")
    # This block size crosses the ends of segments.
    client.run("verified_fio randwrite 384k 1")
    for op in ("write", "read"):
        shares = [node.io_bytes(op) / MIB for node in cluster.data_servers]
        assert sum(shares) >= 48 and min(shares) >= sum(shares) / 6, f"MiB of {op} on each data server: {shares}"
    cluster.expect_nothing_proxied()

    client.run("mkdir -p wide/below wider && put a wide/below/f && put a wider/f")
    client.run("mv wider/f wide/moved && same wide/moved /run/a && same wide/below/f /run/a")
    expect([segment["length"] // MIB for segment in cluster.segments("/wide/below/f")], [8] * 2, "below the path")
    expect([segment["length"] // MIB for segment in cluster.segments("/wide/moved")], [2] * 8, "made beside it")
    nodes = [segment["copies"][0]["node"] for segment in cluster.segments("/wide/moved")]
    expect(sorted(nodes[:3]), ["ds1", "ds2", "ds3"], "servers of consecutive segments")


def case_holes_and_truncation(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    changes = [
        "touch $f",
        "truncate -s 70001 $f",
        "put a $f bs=1000 count=5",
        "put b $f bs=1000 seek=6290 count=7",
        "put a $f bs=4096 seek=1000 count=48 oflag=$direct",
        "truncate -s 9000001 $f",
        "truncate -s 4M $f",
        "truncate -s 3000 $f",
        "truncate -s 7M $f",
        "echo tail >>$f",
        "head -c 5M /run/b >$f",
        "printf x >$f",
    ]
    for change in changes:
        client.run(f"f=f direct=direct; {change} && f=/run/model direct=sync && {change} && same f /run/model")

    # The size shrinks and grows while the writer keeps its layout.
    client.python("""
for path in "f", "/run/model":
    file = os.open(path, os.O_WRONLY)
    os.pwrite(file, b"old" * (1 << 20), 0)
    os.ftruncate(file, 10)
    os.pwrite(file, b"new", 100)
    os.close(file)""")
    client.run("same f /run/model")

    client.run("put a sparse seek=1T oflag=seek_bytes count=1 && cold")
    client.prints("stat -c %s sparse", (1 << 40) + MIB)
    client.run("direct sparse skip=$((1024 * 1024 - 1)) | cmp - <(head -c 1M /dev/zero; head -c 1M /run/a)")
    # Sealing drops the first segment, which was placed with the open and never written.
    cluster.await_sealed("/sparse")
    expect(len(cluster.segments("/sparse")), 1, "segments of a sparse file")


def case_close_to_open(lab: Lab) -> None:
    Cluster(lab).start()
    first, second = Client(lab, 1).mount(), Client(lab, 2).mount()

    first.run("echo short >f")
    second.prints("cat f", "short")
    first.run("cat /run/a >f")
    second.run("cmp f /run/a && put b f")
    first.run("cmp f /run/b && truncate -s 3000000 f")
    second.run("head -c 3000000 /run/b | cmp - f")

    # Same size, in quick succession: only the change attribute tells the versions apart.
    for number in range(4):
        writer, reader = (first, second) if number % 2 else (second, first)
        writer.run(f"echo {number} 1<>f")
        reader.prints("head -n 1 f", number)

    first.run(": >f")
    with first.background("put a f bs=1000 count=5001"):
        second.run("put a f bs=1000 skip=5001 seek=5001")
    for client in first, second:
        client.run("same f /run/a")


def case_sealed_files(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    attributes = "cold && stat -c '%s %.9Y %.9Z' f"

    client.run("put a f")
    written = client.run(attributes)
    cluster.await_sealed("/f")
    client.run("same f /run/a")
    client.prints(attributes, written)

    # A reader keeps its layouts throughout. The write delegation has to go, or it would keep the file open.
    client.run("put a f && cold && exec 3<f && direct /dev/fd/3 >/dev/null")
    cluster.await_sealed("/f")
    client.run("cp /run/a /run/model")
    client.run("(for f in f /run/model; do put b $f bs=1000 seek=2000 count=300 && echo end >>$f || exit; done)")
    client.run("cmp - /run/model <&3 && exec 3<&- && same f /run/model")
    rewritten = client.run(attributes)
    assert float(rewritten.split()[1]) > float(written.split()[1]), f"mtime went from {written} to {rewritten}"

    cluster.await_sealed("/f")
    client.prints(attributes, rewritten)
    cluster.expect_nothing_proxied()
    cluster.crash()
    cluster.start()
    client.run("same f /run/model")
    client.prints(attributes, rewritten)


def case_lost_object_is_an_error(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    client.run("put a sealed")
    cluster.await_sealed("/sealed")
    client.run("put b fresh")

    cluster.crash(*cluster.data_servers)
    for sample in "ab":
        cluster.objects(sample)[1].unlink()
    cluster.start(*cluster.data_servers)

    for path, sample in ("sealed", "a"), ("fresh", "b"):
        client.run(f"cold && direct {path} skip=4 | cmp -i 0:4M - /run/{sample}")
        client.fails(f"direct {path} skip=2 count=1 >/dev/null", "Input/output error")
        client.fails(f"cold && cmp {path} /run/{sample}", "Input/output error")
    client.run("rm sealed fresh && put a new && same new /run/a")
