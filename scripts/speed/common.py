"""Getting into the lab, running the load generator, and printing tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.lab import ROOT, SCRIPTS

STOP_SECONDS_MAX = 30


@dataclass(frozen=True)
class Sample:
    """One workload in one round."""

    rate: float
    p99_milliseconds: float = 0
    cpu_microseconds: float = 0


def start_bench(program: Path, server: str, options: str, wrapper: Iterable[str] = ()) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([*wrapper, program, "bench", server, "--json", *options.split()], stdout=subprocess.PIPE)


def finish_bench(process: "subprocess.Popen[bytes]") -> dict[str, Sample]:
    output = process.communicate()[0]
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {
        result["workload"]: Sample(
            result["units_per_second"],
            result["p99_seconds"] * 1e3,
            (result["server_cpu_seconds"] or 0) / result["units"] * 1e6,
        )
        for result in json.loads(output)["results"]
    }


def bench(program: Path, server: str, options: str) -> dict[str, Sample]:
    return finish_bench(start_bench(program, server, options))


def evict(directory: Path) -> None:
    """Drops the files below `directory` from the page cache."""
    os.sync()
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A new directory. If anything fails, the ends of the logs in it are shown."""
    with tempfile.TemporaryDirectory(prefix="fanfs-bench-", dir=parent) as name:
        Path(name).chmod(0o755)
        try:
            yield Path(name)
        except (AssertionError, subprocess.CalledProcessError):
            for path in [*Path(name).glob("*.log"), *Path(name).glob("*.ganesha/log")]:
                print(path, *path.read_text(errors="replace").splitlines()[-10:], sep="\n", file=sys.stderr)
            raise
    # What one run leaves unwritten must not count against the next.
    os.sync()


def stop(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS_MAX)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def print_table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    titles = list(heading)
    print("|", " | ".join(titles), "|")
    print("|---" + "|--:" * (len(titles) - 1) + "|")
    for row in rows:
        print("|", " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)
    print()


def run_in_lab(parser: argparse.ArgumentParser, packages: list[str], main: Callable[[argparse.Namespace], None]) -> None:
    """Gets all ready, then starts this script again inside a private network, where it calls `main`."""
    parser.add_argument("--directory", type=Path, default=Path("/var/tmp"), help="on the disk to use; default: /var/tmp")
    parser.add_argument("--program", type=Path, help="a fanfs to use instead of building one")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments, options = parser.parse_known_args()
    arguments.options = " ".join(options)
    try:
        if arguments.inside:
            return main(arguments)
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        if subprocess.run(["dpkg", "-s", *packages], capture_output=True).returncode != 0:
            apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
            subprocess.run([*apt, "update"], check=True, stdout=sys.stderr)
            subprocess.run([*apt, "install", "--no-install-recommends", *packages], check=True, stdout=sys.stderr)
        program = arguments.program
        if program is None:
            subprocess.run(["cargo", "build", "--locked", "--release"], check=True, cwd=ROOT)
            program = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/fanfs"
        inside = [sys.executable, "-B", *sys.argv, "--inside", "--program", str(program.resolve())]
        command = [*as_root, str(SCRIPTS / "lab"), *inside]
        os.execvp(command[0], command)
    except (subprocess.CalledProcessError, OSError, AssertionError) as error:
        sys.exit(f"{parser.prog}: {error}")
