"""A long cable for a machine of the lab. Unlike a TCP relay, it lets TCP itself see the round trip."""

import fcntl
import multiprocessing
import os
import select
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from harness.lab import Lab
from harness.machines import Machine

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
FRAME_BYTES_MAX = 1 << 17


def open_tap(name: str) -> int:
    """Opens a device whose frames are not cut to the MTU, as there would be too many for this program."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def carry(other_end: dict[int, int], seconds: float) -> None:
    underway: deque[tuple[float, int, bytes]] = deque()
    while True:
        while underway and underway[0][0] <= time.monotonic():
            _, tap, frame = underway.popleft()
            os.write(tap, frame)
        timeout = max(0.0, underway[0][0] - time.monotonic()) if underway else None
        for tap in select.select(list(other_end), [], [], timeout)[0]:
            with suppress(BlockingIOError):
                underway.append((time.monotonic() + seconds, other_end[tap], os.read(tap, FRAME_BYTES_MAX)))


@contextmanager
def distant_machine(lab: Lab, number: int, round_trip: float) -> Iterator[Machine]:
    machine, near, far = Machine(lab, number), open_tap(f"near{number}"), open_tap(f"far{number}")
    lab.shell(
        f"""ip link add site{number} up type bridge; ip link set {machine.port} master site{number}
        ip link set far{number} mtu 9000 txqueuelen 10000 master site{number} up
        ip link set near{number} mtu 9000 txqueuelen 10000 master lab0 up"""
    )
    process = multiprocessing.Process(target=carry, args=({near: far, far: near}, round_trip / 2))
    process.start()
    try:
        yield machine
    finally:
        process.kill()
        os.close(near)
        os.close(far)
