"""What the machine does with no file server in the way."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

from harness.lab import MIB

from .common import Sample


def write_and_sync(path: Path, mebibytes: int) -> Sample:
    block, began = os.urandom(MIB), time.monotonic()
    with path.open("wb", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(block)
        os.fdatasync(file)
    return Sample(mebibytes / (time.monotonic() - began))


def fio_read(path: Path) -> Sample:
    options = "--name=read --rw=read --bs=1M --direct=1 --ioengine=libaio --iodepth=16 --output-format=json"
    report = json.loads(subprocess.check_output(["fio", f"--filename={path}", *options.split()]))
    return Sample(report["jobs"][0]["read"]["bw_bytes"] / MIB)


def sendfile_loop(path: Path, host: str, seconds: float) -> Sample:
    """One process sends the cached file over and over, and another receives it into one buffer."""
    block, size = bytearray(MIB), path.stat().st_size
    with path.open("rb", buffering=0) as file, socket.create_server((host, 0)) as listener:
        while file.readinto(block):
            pass
        sender = os.fork()
        if sender == 0:
            try:
                connection, offset = socket.create_connection(listener.getsockname()), 0
                while True:
                    offset = (offset + os.sendfile(connection.fileno(), file.fileno(), offset, MIB)) % size
            finally:
                os._exit(0)
        with listener.accept()[0] as connection:
            received, began = 0, time.monotonic()
            while (elapsed := time.monotonic() - began) < seconds:
                received += connection.recv_into(block)
    os.waitpid(sender, 0)
    return Sample(received / MIB / elapsed)


def sync_loop(path: Path, seconds: float) -> Sample:
    """Times synced overwrites of blocks that exist, which is the cheapest thing to make durable."""
    block, count, began = os.urandom(4096), 0, time.monotonic()
    with path.open("r+b", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while (elapsed := time.monotonic() - began) < seconds:
            os.pwrite(file.fileno(), block, count % 256 * len(block))
            os.fdatasync(file)
            count += 1
    return Sample(count / elapsed)
