"""Once `close` has succeeded, other clients and later snapshots have the bytes, whatever the cluster was doing.

No writer here syncs. `fsync` retries a WRITE that was refused or cancelled, which would hide the fault;
`close` reports success and leaves the pages for a write-back half a minute later.
"""

import itertools
import random
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.checks import expect, until
from harness.client import Client, python_command
from harness.cluster import MDS_HOST, Cluster, Json, Node
from harness.lab import MIB, Lab

NO_SPACE = "No space left on device"
# Three segments, so that each file meets every data server.
FILE_BYTES = 5 * MIB
# Well short of a write-back, so that a read which had to wait for one fails.
READ_SECONDS_MAX = 15
# After a server has failed, a file is held until its writer's CLOSE, or for about 40 s.
HELD_SECONDS_MAX = 60
# After this long, Linux gives up a call to a data server or sends it again.
CALL_SECONDS = 60


def version(number: int) -> str:
    """A command that prints a file's worth of bytes, which differ throughout from those of any other number."""
    return f"dd if=/run/a bs={FILE_BYTES} count=1 iflag=skip_bytes skip={number} status=none"


def overwrite(writer: Client, path: str, number: int) -> None:
    writer.run(f"{version(number)} of={path} conv=notrunc")


def timed(client: Client, command: str) -> float:
    began = time.monotonic()
    client.run(command)
    return time.monotonic() - began


def promptly(reader: Client, command: str) -> None:
    seconds = timed(reader, command)
    assert seconds < READ_SECONDS_MAX, f"`{command}` took {seconds:.1f} s"


def expect_version(reader: Client, path: str, number: int) -> None:
    promptly(reader, f"{version(number)} | cmp - {path}")


def expect_no_recall(cluster: Cluster) -> None:
    assert cluster.mds.metric("fanfs_mds_operations_total", op="LayoutGet", status="Ok"), "no layout was given out"
    expect(cluster.mds.metric("fanfs_mds_callbacks_total", op="LayoutRecall"), 0, "layouts recalled")


def two_clients(lab: Lab) -> tuple[Client, Client]:
    return Client(lab, 1).mount(), Client(lab, 2).mount()


@contextmanager
def closing_afterwards(writer: Client, path: str, writes_first: bool) -> Iterator[None]:
    """Keeps a new file open during the block, and writes version 0 to it before or after.

    /run/background then has the seconds that `close` took. A shell cannot do this, as each of its children flushes.
    """
    code = f"""
data, file = open("/run/a", "rb").read({FILE_BYTES}), os.open({path!r}, os.O_CREAT | os.O_WRONLY, 0o644)
written = os.write(file, data) if {writes_first} else 0
open("/run/opened", "w").close()
while not os.path.exists("/run/stop"):
    time.sleep(0.1)
assert written + os.write(file, data[written:]) == len(data)
began = time.monotonic()
os.close(file)
print(f"{{time.monotonic() - began:.1f}}")"""
    with writer.background(python_command(code)):
        writer.run("until [ -e /run/opened ] || ! kill -0 $!; do sleep 0.1; done; cat /run/background; rm /run/opened")
        yield


def drive_of(cluster: Cluster, node: Node) -> Json:
    drive: Json = next(entry for entry in cluster.ask("status")["nodes"] if entry["name"] == node.name)["drives"][0]
    return drive


def case_cp_until_the_tier_is_full(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1)
    lab.mount_disk(cluster.data_servers[0].directory, 100)
    cluster.start()
    writer, reader = two_clients(lab)
    writer.run(f"{version(0)} of=/run/model")

    copied = [name for name in (f"f{n}" for n in range(12)) if writer.attempt(f"cp /run/model {name}")[0] == 0]
    assert copied, "no file fitted"
    for name in copied:
        expect_version(reader, name, 0)
    writer.fails("cp /run/model last", NO_SPACE)
    lab.report(f"{len(copied)} of 12 files fitted")


def case_cp_until_the_quota_is_full(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1).start()
    writer, reader = two_clients(lab)
    writer.run(f"{version(0)} of=/run/model; mkdir q; echo first >q/small")
    cluster.ask("quota", "set", "/q", "--bytes", "12MiB")

    copied = [name for name in (f"q/f{n}" for n in range(5)) if writer.attempt(f"cp /run/model {name}")[0] == 0]
    assert 2 <= len(copied) <= 3, f"these fitted: {copied}"
    for name in copied:
        expect_version(reader, name, 0)
    writer.run("echo FIRST | dd of=q/small conv=notrunc status=none")
    status, _ = writer.attempt("dd if=/run/model of=q/small bs=4k seek=1 count=1 conv=notrunc")
    assert status != 0, "a file has grown beyond the quota"
    promptly(reader, "echo FIRST | cmp - q/small")


def case_cp_beside_one_full_drive(lab: Lab) -> None:
    cluster, files = Cluster(lab), range(9)
    for node in cluster.data_servers:
        lab.mount_disk(node.directory, 256)
    cluster.start().await_health("ok")
    writer, reader = two_clients(lab)
    full = cluster.data_servers[0]
    reserve: int = shutil.disk_usage(full.directory).free - drive_of(cluster, full)["free_bytes"]
    writer.run(f"{version(0)} of=/run/model")
    for number in files:
        overwrite(writer, f"old{number}", 1)
    cluster.settle()
    assert any(full.name in nodes for nodes in cluster.holders("/old0")), f"{full.name} holds no part of old0"

    # Something else takes the room, and keeps it.
    with closing_afterwards(writer, "open", writes_first=True):
        lab.shell(f"fallocate -l {shutil.disk_usage(full.directory).free - reserve + MIB} {full.directory}/filler")
        writer.run("cp /run/model first")
    for name in "first", "open":
        expect_version(reader, name, 0)
    for number in files:
        writer.run(f"cp /run/model new{number}")
        overwrite(writer, f"old{number}", 2)
        expect_version(reader, f"new{number}", 0)
        expect_version(reader, f"old{number}", 2)

    def has_room() -> bool:
        state: str = drive_of(cluster, full)["state"]
        return state == "up" and shutil.disk_usage(full.directory).free > reserve

    until(has_room, "the full drive has room again")
    reader.run("cold")
    for number in files:
        expect_version(reader, f"old{number}", 2)


def case_overwrite_after_a_snapshot(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    writer, reader = two_clients(lab)
    writer.run("cp /run/a f")

    def replace(number: int) -> None:
        old, new = ("b", "a") if number % 2 else ("a", "b")
        cluster.ask("snapshot", "create", "/", f"v{number}")
        writer.run(f"dd if=/run/{new} of=f bs=1M conv=notrunc status=none")
        promptly(reader, f"cmp f /run/{new}")
        promptly(reader, f"cmp .snapshot/v{number}/f /run/{old}")

    for number in range(6):
        # The count does not tell a reader's layouts from a writer's, so the reader keeps none.
        reader.unmount()
        reader.mount()
        replace(number)
    expect_no_recall(cluster)
    # Once more, with all that the reader has cached.
    replace(6)


def write_beside(cluster: Cluster, writer: Client, reader: Client, paths: list[str], task: Callable[[], None]) -> None:
    """Writes each path in turn while `task` is repeated, and checks it and a snapshot made right after the close."""
    stop = threading.Event()

    def repeat() -> int:
        count, pauses = 0, random.Random(0)
        while not stop.wait(pauses.uniform(0, 0.2)):
            task()
            count += 1
        return count

    with ThreadPoolExecutor(1) as pool:
        admin = pool.submit(repeat)
        try:
            for number, path in enumerate(paths):
                overwrite(writer, path, number)
                cluster.ask("snapshot", "create", "/", f"after{number}")
                expect_version(reader, path, number)
                expect_version(reader, f".snapshot/after{number}/{path}", number)
        finally:
            stop.set()
    assert admin.result() >= 3, f"the task ran only {admin.result()} times"
    expect_no_recall(cluster)


def case_dd_beside_snapshots(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    writer, reader = two_clients(lab)
    names = (f"v{number}" for number in itertools.count())

    def snapshot() -> None:
        cluster.ask("snapshot", "create", "/", next(names))

    write_beside(cluster, writer, reader, [f"f{number}" for number in range(25)], snapshot)


def case_dd_beside_drains(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    writer, reader = Client(lab, 1).mount(), Client(lab, 2)
    # What it reads is moved meanwhile, and the count of recalls is to be the writer's alone.
    reader.forget_layouts()
    reader.mount()
    nodes = itertools.cycle(cluster.data_servers)

    def drain() -> None:
        name = next(nodes).name
        cluster.ask("drain", name)
        cluster.ask("undrain", name)

    write_beside(cluster, writer, reader, [f"f{number // 2}" for number in range(26)], drain)


def case_open_while_thousands_are_sealed(lab: Lab) -> None:
    """A drive with the smallest journal remembers 5,200 sealed objects, and then distrusts all older handles."""
    cluster = Cluster(lab, data_servers=1)
    drive = cluster.data_servers[0].directory
    # The journal's size is fixed by that of the file system at the first start.
    lab.shell(f"mount -t tmpfs -o size=200M tmpfs {drive}")
    cluster.start().await_health("ok")
    expect((drive / "journal").stat().st_size // MIB, 8, "MiB of journal")
    lab.shell(f"mount -o remount,size=1G {drive}")
    writer, reader = two_clients(lab)

    with closing_afterwards(writer, "f", writes_first=False):
        lab.shell(f"{lab.program} bench {MDS_HOST} -w small-write --small-files 6000 --keep others")
        cluster.ask("wait", "/others", "--timeout", "55s")
    expect_version(reader, "f", 0)
    expect_no_recall(cluster)


def close_during_silence(lab: Lab, is_killed: bool) -> None:
    cluster = Cluster(lab, copies=2).start()
    writer, reader = two_clients(lab)
    victim = cluster.data_servers[1]
    # A first connection that meets silence is another matter, which `faults` measures.
    writer.run("cp /run/a warm")
    reader.run("cmp warm /run/a")

    with closing_afterwards(writer, "f", writes_first=True):
        victim.process.send_signal(signal.SIGSTOP)
        if is_killed:
            # With the writes of the close in its sockets, and before the metadata server has given it up.
            threading.Timer(2, cluster.crash, [victim]).start()
    opening = timed(reader, "exec 3<f")
    reading = timed(reader, f"{version(0)} | cmp - /dev/fd/3")
    closing = float(writer.run("cat /run/background"))
    lab.report(f"close took {closing} s, the other client's open {opening:.1f} s and its read {reading:.1f} s")
    # Linux 5.10 cancels no call, and has been seen to wait out more than one timeout.
    timeouts = 2 if lab.kernel == "5.10" else 1
    assert closing < timeouts * CALL_SECONDS + READ_SECONDS_MAX, f"close took {closing} s"
    assert opening + reading < HELD_SECONDS_MAX, f"the other client waited for {opening + reading:.1f} s"


def case_a_data_server_dies_during_close(lab: Lab) -> None:
    close_during_silence(lab, is_killed=True)


def case_a_data_server_hangs_during_close(lab: Lab) -> None:
    """Linux 5.10 cancels nothing on a recall, so its pause is far longer."""
    close_during_silence(lab, is_killed=False)


def case_overwrites_outlast_the_metadata_server(lab: Lab) -> None:
    """A WRITE that has timed out must not be applied after the one that replaced it."""
    cluster = Cluster(lab, data_servers=1).start()
    writer, reader = two_clients(lab)
    # The gaps make each block a WRITE of its own.
    offsets = "range(0, 50 * 8192, 8192)"
    count_up = f"""
file, number = os.open("/mnt/f", os.O_CREAT | os.O_WRONLY, 0o644), 0
while not os.path.exists("/run/stop"):
    time.sleep(0.2)
    number += 1
    for at in {offsets}:
        os.pwrite(file, b"%7d " % number * 512, at)
    # Starts the write-back, and does not wait for it.
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
os.close(file)
print(number)"""

    # The shell looks at its directory before it starts a program, and would wait for the server too.
    writer.run("cd /")
    with writer.background(python_command(count_up)):
        until(lambda: cluster.data_servers[0].io_bytes("write") > MIB, "the writer is at work")
        cluster.crash(cluster.mds)
        # The pass that is stuck by now is the last, since a later one would mend what went wrong.
        time.sleep(CALL_SECONDS / 2)
        writer.run("touch /run/stop")
        time.sleep(CALL_SECONDS / 2 + 15)
        cluster.start(cluster.mds)
    last = writer.run("cat /run/background")

    began = time.monotonic()
    numbers = reader.python(f"""
data = open("f", "rb").read()
print(*(b"+".join(set(data[at : at + 4096].split())).decode() for at in {offsets}))""")
    seconds = time.monotonic() - began
    expect(numbers.split(), [last] * 50, "the number in each block")
    lab.report(f"the other client's read took {seconds:.1f} s")
    assert seconds < HELD_SECONDS_MAX, f"the other client waited for {seconds:.1f} s"


# Neither writes before both have opened, as in an MPI job. Every other file has bytes for the truncation to remove.
RANK = """
import socket
PART = 64 << 10
def part(number, rank):
    return b"%5d.%d " % (number, rank) * (PART // 8)
def barrier():
    peer.sendall(b".")
    assert peer.recv(1), "the other rank has failed"
if rank == 0:
    listener = socket.create_server(("", 7000))
    open("/run/listening", "w").close()
    peer = listener.accept()[0]
else:
    peer = socket.create_connection(("192.0.2.101", 7000))
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
wrong, longest = [], 0.0
for number in range(100):
    if rank == 0 and number % 2:
        with open(f"f{number}", "wb") as old:
            old.write(b"old" * PART)
    barrier()
    file = os.open(f"f{number}", os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o644)
    barrier()
    os.pwrite(file, part(number, rank), rank * PART)
    os.close(file)
    barrier()
    began = time.monotonic()
    with open(f"f{number}", "rb") as whole:
        if whole.read() != part(number, 0) + part(number, 1):
            wrong.append(number)
    longest = max(longest, time.monotonic() - began)
print(f"{longest:.1f}", *wrong)"""


def case_two_ranks_truncate_one_file(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    first, second = two_clients(lab)
    with first.background(python_command(f"rank = 0{RANK}")):
        first.run("until [ -e /run/listening ] || ! kill -0 $!; do sleep 0.1; done")
        results = [second.python(f"rank = 1{RANK}")]
    for result in *results, first.run("cat /run/background"):
        longest, *wrong = result.split()
        expect(wrong, [], "rounds in which a rank read wrong bytes")
        assert float(longest) < READ_SECONDS_MAX, f"a read took {longest} s"
    expect_no_recall(cluster)
