"""Snapshots, and the totals of directories."""

import argparse
import time
from collections.abc import Iterator

from harness.lab import Lab

from .clusters import load, new_cluster, running
from .common import print_table

FILES = 100_000
# A snapshot's work is per file and segment, so the files have data. 20,000 of them take 2 GiB.
WRITTEN_FILES = 20_000


def snapshots(lab: Lab, _: argparse.Namespace) -> None:
    with running(new_cluster(lab, 1)) as cluster:

        def timed(title: str, *words: str) -> list[object]:
            began = time.monotonic()
            files = cluster.ask(*words)["files"]
            return [title, files, f"{time.monotonic() - began:.2f}"]

        def rows() -> Iterator[list[object]]:
            load(cluster, f"--keep set --small-files {WRITTEN_FILES} -w small-write")
            cluster.ask("snapshot", "create", "/set", "part")
            load(cluster, "--keep large --files 1 -w create")
            for number in range(FILES // WRITTEN_FILES):
                cluster.ask("snapshot", "clone", "/set", "part", f"/large/{number}")
            yield timed("`snapshot create`", "snapshot", "create", "/large", "v1")
            yield timed("`snapshot clone`", "snapshot", "clone", "/large", "v1", "/clone")
            yield timed("`du`", "du", "/large")
            yield timed("`quota set`", "quota", "set", "/large", "--bytes", "1TiB")

        print_table(["Command", "Files", "Seconds"], rows())

        def creates(name: str) -> float:
            return load(cluster, f"--keep {name} --files 20000 -w create")["create"].rate

        alone, snapshot = creates("alone"), cluster.begin("snapshot", "create", "/", "all")
        beside = creates("beside")
        assert snapshot.wait() == 0
        print_table(["Creates/s, alone", "Creates/s, during a snapshot"], [[alone, beside]])
