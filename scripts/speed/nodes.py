"""Data servers behind capped links, so that the links are the limit and not this machine."""

import argparse
import time
from collections.abc import Iterator

from harness.checks import until
from harness.cluster import MDS_HOST, Cluster
from harness.lab import MIB, Lab
from harness.machines import Machine

from .cable import distant_machine
from .clusters import load, new_cluster, running
from .common import evict, finish_bench, print_table, start_bench

NODES_MAX = 8
# As the default stripe is to a link of a few Gbit/s.
STRIPE = "4MiB"
SECONDS = 6


def capped_machines(lab: Lab, first: int, count: int, mbit: int) -> list[Machine]:
    machines = [Machine(lab, number) for number in range(first, first + count)]
    for machine in machines:
        shape = f"root tbf rate {mbit}mbit burst 256kb latency 50ms"
        lab.shell(f"tc qdisc add dev {machine.port} {shape}; {' '.join(machine.wrapper)} tc qdisc add dev eth0 {shape}")
    return machines


def cluster_on(lab: Lab, machines: list[Machine], copies: int) -> Cluster:
    cluster = new_cluster(lab, len(machines), copies)
    cluster.mds.config["mds"]["policies"][0]["stripe"] = STRIPE
    for node, machine in zip(cluster.data_servers, machines):
        machine.house(node)
    return cluster


def scaling(lab: Lab, arguments: argparse.Namespace) -> None:
    machines, link_mebibytes = capped_machines(lab, 1, NODES_MAX, arguments.mbit), arguments.mbit * 1e6 / 8 / MIB

    def rows() -> Iterator[list[object]]:
        alone: list[float] = []
        for count, copies in [(1, 1), (2, 1), (4, 1), (8, 1), (8, 2)]:
            size = int(link_mebibytes * SECONDS / 32) * 32 * count
            with running(cluster_on(lab, machines[:count], copies)) as cluster:
                options = f"--keep run --size {size}MiB --duration {SECONDS}s"
                checkpoint = load(cluster, f"{options} -w checkpoint --depth {32 * count}")
                load(cluster, f"{options} -w read,cosmoflow --duration 1ms --depth 1")
                cluster.settle()
                shared = load(cluster, f"{options} -w read --clients 4 --depth {32 * count}")
                many = load(cluster, f"{options} -w cosmoflow --clients 4 --depth {16 * count}")
            rates = [many["cosmoflow"].rate, shared["read"].rate, checkpoint["checkpoint"].rate]
            alone = alone or rates
            yield [count, copies, *(f"{rate:.1f} ({rate / one / count:.0%})" for rate, one in zip(rates, alone))]

    print(f"MiB/s, and the share of linear scaling. Each link carries {link_mebibytes:.1f} MiB/s each way.\n")
    print_table(["Data servers", "Copies", "Many files read", "One shared file read", "Checkpoint written"], rows())


def interference(lab: Lab, arguments: argparse.Namespace) -> None:
    machines = capped_machines(lab, NODES_MAX + 1, 4, arguments.mbit)
    cluster = cluster_on(lab, machines, copies=2)
    cluster.mds.config["mds"]["rebuild_after"] = "1h"
    options = "--keep run --size 512MiB --files 10000"
    reader, modest = f"{options} -w read --depth 32 --duration 12s", f"{options} -w stat --depth 1 --duration 2s"
    writer = "-w write --size 256MiB --depth 32"
    # Servers tell clients apart by their addresses. On the bridge's own stack, TCP would see the caps as its own.
    here, elsewhere = (Machine(lab, NODES_MAX + number).wrapper for number in (5, 6))
    rows: list[list[object]] = []

    def beside(title: str, victim: str, rival: str) -> None:
        (alone,) = finish_bench(start_bench(lab.program, MDS_HOST, victim, here)).values()
        process = start_bench(lab.program, MDS_HOST, rival, elsewhere)
        time.sleep(1)
        (shared,) = finish_bench(start_bench(lab.program, MDS_HOST, victim, here)).values()
        assert process.poll() is None, f"{title}: the rival ended first"
        (other,) = finish_bench(process).values()
        rows.append([title, alone.rate, shared.rate, f"{shared.rate / alone.rate:.0%}", other.rate])

    with running(cluster):
        load(cluster, f"{options} -w write,create")
        cluster.settle()
        beside("A reader beside a checkpoint, MiB/s", reader, "-w checkpoint --size 640MiB")
        greedy = "--depth 256 --connections 16"
        beside("A reader beside one with 16 connections, MiB/s", reader, f"{reader} --duration 16s {greedy}")
        beside("A writer beside one with 16 connections, MiB/s", writer, f"-w write --size 768MiB {greedy}")
        beside("One stat in flight beside 256, calls/s", modest, f"{modest} --duration 5s {greedy}")

        cluster.settle()
        cluster.crash(cluster.data_servers[0])
        cluster.await_health("degraded")
        time.sleep(4)
        reader += " --duration 4s"
        alone = load(cluster, reader)["read"].rate
        began, removal = time.monotonic(), cluster.begin("remove", cluster.data_servers[0].name)
        shared = load(cluster, reader)["read"].rate
        assert removal.poll() is None, "the rebuild ended first"
        until(lambda: removal.poll() == 0, "the rebuild has ended")
        rate = cluster.mds.metric("fanfs_mds_moved_bytes_total") / MIB / (time.monotonic() - began)
        rows.append(["A reader beside a rebuild, MiB/s", alone, shared, f"{shared / alone:.0%}", rate])

    with running(new_cluster(lab, 1)) as cluster:
        reader = "--keep run --size 512MiB -w read --once --duration 1h"
        load(cluster, reader)
        evict(lab.home)
        alone = load(cluster, reader)["read"].rate
        evict(lab.home)
        process = start_bench(lab.program, MDS_HOST, "--keep burst -w checkpoint --size 2GiB", elsewhere)
        time.sleep(1)
        shared = load(cluster, reader)["read"].rate
        assert process.poll() is None, "the checkpoint ended first"
        title = "One data server with no cap: uncached reads beside a checkpoint, MiB/s"
        rows.append([title, alone, shared, f"{shared / alone:.0%}", finish_bench(process)["checkpoint"].rate])
    print_table(["Four data servers, two copies", "Alone", "Beside the rival", "Kept", "The rival's rate"], rows)


def long_links(lab: Lab, _: argparse.Namespace) -> None:
    """Measures one client and two at once, each on a long cable of its own that has no cap."""

    def row(index: int, milliseconds: int) -> list[object]:
        first, second = (distant_machine(lab, 20 + 2 * index + number, milliseconds / 1000) for number in (0, 1))
        with first as one, second as other, running(new_cluster(lab, 1)):

            def rate(workload: str, *machines: Machine) -> float:
                options = f"--size 512MiB --duration 2s --spot-check -w {workload} --keep"
                processes = [start_bench(lab.program, MDS_HOST, f"{options} {it.port}", it.wrapper) for it in machines]
                return sum(finish_bench(process)[workload].rate for process in processes)

            cells: list[object] = [f"{milliseconds} ms"]
            for workload in "write", "read":
                alone, together = rate(workload, one), rate(workload, one, other)
                cells += [alone, f"{together:,.0f} ({together / alone:.0%})"]
            return cells

    rows = [row(index, milliseconds) for index, milliseconds in enumerate([1, 10, 20])]
    print_table(["Round trip", "One writer, MiB/s", "Two together", "One reader, MiB/s", "Two together"], rows)


def rebuild(lab: Lab, _: argparse.Namespace) -> None:
    """Measures a rebuild with no caps, so all four nodes share this machine's disk and cores."""
    with running(new_cluster(lab, 4, copies=2)) as cluster:
        load(cluster, "--keep run --size 1GiB -w checkpoint")
        cluster.settle()
        cluster.crash(cluster.data_servers[0])
        time.sleep(4)
        began = time.monotonic()
        cluster.ask("remove", cluster.data_servers[0].name)
        seconds, moved = time.monotonic() - began, cluster.mds.metric("fanfs_mds_moved_bytes_total") / MIB
    print_table(["Rebuild", "MiB", "Seconds", "MiB/s"], [["One of four nodes", moved, f"{seconds:.1f}", moved / seconds]])
