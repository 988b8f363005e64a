"""fanfs beside Linux's own NFS server. Both run in one guest on one disk, and what loads them outside it."""

import argparse
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.client import Client
from harness.cluster import CLIENTS
from harness.lab import SCRIPTS, Lab

from .common import bench, print_table

HOST = "192.0.2.101"
# That of fanfs, and that of the kernel's server.
PORTS = (3049, 2049)
ROUNDS = 3
OPTIONS = "--size 64MiB --small-files 200 --files 1500 --duration 2s"
# Without former clients for nfsdcld to find, grace ends at once.
KERNEL_SERVER = f"""
mkdir /mnt/kernel /run/rpc_pipefs /var/lib/nfs/nfsdcld && touch /var/lib/nfs/etab &&
mount -t nfsd nfsd /proc/fs/nfsd && mount -t rpc_pipefs sunrpc /run/rpc_pipefs &&
nfsdcld --pipefsdir /run/rpc_pipefs &&
exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check {CLIENTS}:/mnt/kernel &&
rpc.mountd -N 2 -N 3 && rpc.nfsd -N 3 --grace-time 10 16"""
FILES = 150
MEBIBYTES = 16
# The hard cases have the sizes of IO500's, which fit no page.
MDTEST_EASY = f"mdtest -F -n {FILES} -d /mnt/easy"
MDTEST_HARD = f"mdtest -F -n {FILES} -d /mnt/hard -w 3901 -e 3901"
IOR_EASY = f"ior -k -e -t 1m -b {MEBIBYTES}m -o /mnt/ior-easy"
IOR_HARD = f"ior -k -e -t 47008 -b 47008 -s {(MEBIBYTES << 20) // 47008} -o /mnt/ior-hard"


@dataclass(frozen=True)
class Phase:
    """One run of mdtest or IOR."""

    title: str
    command: str
    # How the line begins whose first number is the rate.
    label: str
    # How many files or MiB it works on.
    units: int


WARM_UP = Phase("All of mdtest", "mdtest -F -n 20 -d /mnt/warm -w 3901 -e 3901", "File creation", 20)
PHASES = [
    Phase("mdtest easy, creates/s", f"{MDTEST_EASY} -C", "File creation", FILES),
    Phase("mdtest easy, stats/s", f"{MDTEST_EASY} -T", "File stat", FILES),
    Phase("mdtest easy, removes/s", f"{MDTEST_EASY} -r", "File removal", FILES),
    Phase("mdtest hard, creates/s", f"{MDTEST_HARD} -C", "File creation", FILES),
    Phase("mdtest hard, stats/s", f"{MDTEST_HARD} -T", "File stat", FILES),
    Phase("mdtest hard, reads/s", f"{MDTEST_HARD} -E", "File read", FILES),
    Phase("mdtest hard, removes/s", f"{MDTEST_HARD} -r", "File removal", FILES),
    Phase("IOR easy, MiB/s written", f"{IOR_EASY} -w", "write", MEBIBYTES),
    Phase("IOR easy, MiB/s read", f"{IOR_EASY} -r", "read", MEBIBYTES),
    Phase("IOR hard, MiB/s written", f"{IOR_HARD} -w", "write", MEBIBYTES),
    Phase("IOR hard, MiB/s read", f"{IOR_HARD} -r", "read", MEBIBYTES),
]


@dataclass(frozen=True)
class Outcome:
    """One phase against one server."""

    rate: float
    calls_per_unit: float


def start_servers(lab: Lab) -> Client:
    assert Path("/usr/sbin/rpc.nfsd").exists(), "this needs Debian's nfs-kernel-server"
    subprocess.run([SCRIPTS / "setup"], check=True, stdout=subprocess.DEVNULL)
    lab.shell("mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 disk.image 2G")
    guest = Client(lab, disk=lab.home / "disk.image")
    guest.run(f"mount /dev/vda /mnt && cp {lab.program} /run/fanfs && {KERNEL_SERVER}")
    guest.run(f"/run/fanfs serve /mnt/fanfs --listen {HOST}:{PORTS[0]} --allow {CLIENTS} >/run/log 2>&1 &")
    guest.run("until grep -q 'mount -t nfs' /run/log; do kill -0 $! || exit; sleep 0.2; done")
    return guest


def kernel(lab: Lab, _: argparse.Namespace) -> None:
    guest = start_servers(lab)
    rounds = [[bench(lab.program, f"{HOST}:{port}", OPTIONS) for port in PORTS] for _ in range(ROUNDS)]
    guest.cut_power()
    rows: list[list[object]] = []
    for workload in rounds[0][0]:
        ours, theirs = (median(pair[side][workload].rate for pair in rounds) for side in (0, 1))
        rows.append([workload, ours, theirs, f"{ours / theirs:.2f}"])
    print_table(["Workload, emulated", "fanfs", "The kernel's server", "Ratio"], rows)


def calls_so_far(client: Client) -> int:
    """Counts the NFS calls of every version, and so those to data servers too."""
    return int(client.run("grep ^rpc /proc/net/rpc/nfs").split()[1])


def run_phase(client: Client, port: int, phase: Phase) -> Outcome:
    """Runs a phase on a new mount, so that the client's caches hold nothing of the phase before."""
    client.mount(f"vers=4.2,port={port}", host=HOST)
    before = calls_so_far(client)
    output = client.run(f"cd / && /run/{phase.command}")
    # The client returns its delegations only now.
    client.unmount()
    rate = re.search(rf"^\s*{phase.label}[\s:]+([\d.]+)", output, re.MULTILINE)
    assert rate, f"`{phase.command}` gave no rate: {output}"
    return Outcome(float(rate[1]), (calls_so_far(client) - before) / phase.units)


def mdtest_and_ior(lab: Lab, _: argparse.Namespace) -> None:
    """Runs each phase once, with one rank. On a guest's one processor, further ranks would spin at their barriers."""
    programs = [path for name in ("mdtest", "ior") if (path := shutil.which(name))]
    assert len(programs) == 2, "this needs mdtest and ior on PATH"
    servers, client = start_servers(lab), Client(lab, 2)
    client.run(f"cp {' '.join(programs)} /run")
    # The emulator translates code as it first runs, which must not count against the server that comes first.
    for port in PORTS:
        run_phase(client, port, WARM_UP)

    def row(phase: Phase) -> list[object]:
        ours, theirs = (run_phase(client, port, phase) for port in PORTS)
        calls = f"{ours.calls_per_unit:.1f} / {theirs.calls_per_unit:.1f}"
        return [phase.title, f"{ours.rate:,.1f}", f"{theirs.rate:,.1f}", f"{ours.rate / theirs.rate:.2f}", calls]

    heading = ["Phase, emulated", "fanfs", "The kernel's server", "Ratio", "Calls for each file or MiB"]
    print_table(heading, map(row, PHASES))
    client.cut_power()
    servers.cut_power()
