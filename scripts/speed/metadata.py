"""The metadata server with many files, many clients, and on PostgreSQL."""

import argparse
import time
from collections.abc import Iterator
from statistics import median

from harness.cluster import MDS_HOST
from harness.lab import Lab
from harness.machines import DATABASE_HOST, Database

from .clusters import load, new_cluster, peak_mebibytes, running
from .common import finish_bench, print_table, start_bench
from .distance import far_away

ROUNDS = 5
DATABASE_ROUND_TRIP = 0.002
WORKLOADS = ["create", "stat", "list", "remove"]


def files(lab: Lab, arguments: argparse.Namespace) -> None:
    """Measures a growing namespace. Each million is a directory. The newest is in the cache, and the oldest, in the end, is not."""

    def rows() -> Iterator[list[object]]:
        with running(new_cluster(lab, 1)) as cluster:

            def row(title: str, million: int, workloads: str) -> list[object]:
                found = load(cluster, f"--keep {million} --files 1000000 --duration 3s -w {workloads}")
                rates = [found[name].rate if name in found else "" for name in ("create", "stat", "list")]
                return [title, *rates, peak_mebibytes(cluster.mds)]

            yield row("The first million", 1, "create,stat,list")
            for million in range(2, arguments.millions):
                row("", million, "create")
            yield row(f"The last of {arguments.millions} millions", arguments.millions, "create,stat,list")
            yield row("The first million again", 1, "stat,list")
            load(cluster, "--keep old -w remove")
            cluster.crash(cluster.mds)
            began = time.monotonic()
            cluster.start(cluster.mds)
            seconds = time.monotonic() - began
            rate = load(cluster, "--keep old -w create")["create"].rate
            yield [f"A directory from before a crash; the start took {seconds:.1f} s", rate, "", "", ""]
            for title, directory in [("A new directory, after that", "new"), ("The old one again", "old")]:
                yield [title, load(cluster, f"--keep {directory} -w create")["create"].rate, "", "", ""]

    print_table(["Files", "Creates/s", "Stats/s", "Entries listed/s", "Peak memory, MiB"], rows())


def clients(lab: Lab, _: argparse.Namespace) -> None:
    def row(count: int) -> list[object]:
        with running(new_cluster(lab, 1)) as cluster:
            options = f"--clients {count} --connections 1 --depth 1000 --duration 3s --size 64MiB"
            found = load(cluster, f"{options} -w random-read,create,stat")
            rates = [found[name].rate for name in ("create", "stat", "random-read")]
            return [count, *rates, *(peak_mebibytes(node) for node in cluster.nodes)]

    heading = ["Clients", "Creates/s", "Stats/s", "4 KiB reads/s", "MDS's peak memory, MiB", "DS's peak memory, MiB"]
    print_table(heading, map(row, (16, 1000)))


def copy(lab: Lab, _: argparse.Namespace) -> None:
    """Measures the metadata with and without its copy, in turns. In the data server's failure domain, the metadata has no copy."""

    def measure(domain: str, state: str) -> list[float]:
        cluster = new_cluster(lab, 1)
        cluster.mds.config["mds"]["failure_domain"] = domain
        with running(cluster):
            many = load(cluster, "--duration 3s -w create")["create"]
            alone = load(cluster, "--depth 1 --files 3000 -w create")["create"]
            assert cluster.ask("status")["metadata_copy"]["state"] == state
        return [many.rate, alone.rate, 1e6 / alone.rate]

    rounds = [(measure("ds1", "one_domain"), measure("mds", "current")) for _ in range(ROUNDS)]
    rows = [[title, *map(median, zip(*samples))] for title, samples in zip(["Without", "With"], zip(*rounds))]
    print_table(["The copy", "Creates/s", "Creates/s, one in flight", "Microseconds for that one"], rows)


def postgres(lab: Lab, _: argparse.Namespace) -> None:
    def row(title: str, store: str) -> list[object]:
        cluster = new_cluster(lab, 1)
        cluster.mds.config["mds"]["store"] = store
        with running(cluster):
            found = load(cluster, f"--duration 3s -w {','.join(WORKLOADS)}")
            alone = load(cluster, "--depth 1 --files 2000 -w create")
        return [title, *(found[name].rate for name in WORKLOADS), alone["create"].rate]

    with Database(lab) as database:
        rows = [row("Embedded", "mds"), row("PostgreSQL", database.url)]
    print_table(["Store", "Creates/s", "Stats/s", "Entries listed/s", "Removes/s", "Creates/s, one in flight"], rows)


def distant_database(lab: Lab, _: argparse.Namespace) -> None:
    """Measures what one client's misses cost another whose files are cached. The restart empties the cache."""
    cached, cold = "--keep cached --files 2000 -w stat", "--keep cold --files 300000 -w stat"
    with Database(lab) as database, far_away(DATABASE_HOST, 5432, DATABASE_ROUND_TRIP) as port:
        cluster = new_cluster(lab, 1)
        cluster.mds.config["mds"]["store"] = database.url
        with running(cluster):
            for files in (cached, cold):
                load(cluster, f"{files} --duration 1s")
            cluster.mds.config["mds"]["store"] = database.url.replace(DATABASE_HOST, f"{DATABASE_HOST}:{port}")
            cluster.restart(cluster.mds)
            load(cluster, f"{cached} --duration 2s")

            def measure() -> list[float]:
                alone = load(cluster, f"{cached} --duration 2s")["stat"].rate
                rival = start_bench(lab.program, MDS_HOST, f"{cold} --duration 3s --depth 4")
                time.sleep(0.5)
                beside = load(cluster, f"{cached} --duration 2s")["stat"].rate
                return [alone, beside, beside / alone, finish_bench(rival)["stat"].rate]

            alone, beside, kept, rival = map(median, zip(*(measure() for _ in range(ROUNDS))))
    heading = ["Cached stats/s, alone", "Beside cold stats", "Kept", "Cold stats/s"]
    print_table(heading, [[alone, beside, f"{kept:.0%}", rival]])
