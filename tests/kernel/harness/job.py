"""An application that must not notice a fault, except as a pause."""

from collections.abc import Iterator
from contextlib import contextmanager

from .client import Client, python_command
from .lab import Lab

# Makes files until told to stop, keeps count in /run/count, and at the end checks them all.
JOB = """
def contents(number):
    return f"{number:7} ".encode() * 512
def check(number):
    file = os.open(f"{directory}/{number}", os.O_RDONLY)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    assert all(os.pread(file, 4096, at) == contents(number) for at in offsets), number
    os.close(file)
count, longest = 0, 0.0
while not os.path.exists("/run/stop"):
    began = time.monotonic()
    file = os.open(f"{directory}/new", os.O_CREAT | os.O_EXCL | os.O_WRONLY)
    for at in offsets:
        os.pwrite(file, contents(count), at)
    os.fsync(file)
    os.close(file)
    os.rename(f"{directory}/new", f"{directory}/{count}")
    check(count // 2)
    count, longest = count + 1, max(longest, time.monotonic() - began)
    with open("/run/count", "a") as progress:
        progress.write(".")
    time.sleep(0.1)
open("/proc/sys/vm/drop_caches", "w").write("3")
assert sorted(map(int, os.listdir(directory))) == list(range(count))
for number in range(count):
    check(number)
print(f"{longest:.1f}")"""
# Three segments, so that each file meets every data server.
OFFSETS = [0, 2 << 20, 4 << 20]


@contextmanager
def job(lab: Lab, client: Client, fault: str) -> Iterator[None]:
    """Runs a job on the client, which is at work before the block and again after it."""
    progress = ": >/run/count; until [ $(stat -c %s /run/count) -gt 2 ] || ! kill -0 $!; do sleep 0.2; done"
    directory = client.run("mktemp -d -p .")
    with client.background(python_command(f"directory, offsets = {directory!r}, {OFFSETS}{JOB}")):
        client.run(progress)
        yield
        client.run(progress)
    lab.report(f"{fault}: the job paused for {client.run('cat /run/background')} s")
