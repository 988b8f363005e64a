"""Importing from a local directory."""

import argparse
import shutil
import time
from collections.abc import Iterator

from harness.checks import expect
from harness.lab import Lab

from .clusters import new_cluster, peak_mebibytes, running
from .common import print_table

FILES = 200_000


def imports(lab: Lab, _: argparse.Namespace) -> None:
    """Measures imports. The files are sparse, since none is read. The times include the command's start."""

    def rows() -> Iterator[list[object]]:
        for per_directory in (10, 1000, FILES):
            source = lab.home / "source"
            for number in range(FILES):
                directory = source / str(number // per_directory // 100) / str(number // per_directory)
                if number % per_directory == 0:
                    directory.mkdir(parents=True)
                with (directory / f"sample-{number:08}.jpeg").open("wb") as file:
                    file.truncate(110 << 10)
            with running(new_cluster(lab, 1)) as cluster:
                rates = []
                for counted in ("added", "unchanged"):
                    began = time.monotonic()
                    report = cluster.ask("import", str(source), "/set")
                    rates.append(FILES / (time.monotonic() - began))
                    expect(report[counted] >= FILES, True, f"all files are {counted}")
                yield [f"{per_directory:,}", *rates, peak_mebibytes(cluster.mds)]
            shutil.rmtree(source)

    print_table(["Files to a directory", "Imported/s", "Found unchanged/s", "MDS's peak memory, MiB"], rows())
