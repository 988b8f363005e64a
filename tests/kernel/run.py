"""Runs fanfs against Debian's stock NFS clients. It needs root; `scripts/test kernel` is the usual way in.

Each case runs once for each kernel, in a private network that ends with it and takes its servers,
guests and mounts along. A guest takes seconds to boot, so a case makes several checks with one.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cases import data, delegations, exports, locks, mounts, namespace, sparse, permissions, restarts, servers, space, sparse, suites
from harness.lab import SCRIPTS, Lab

KERNELS = ["6.1", "6.12"]
CASE_SECONDS_MAX = 600
LOG_LINES = 15
CASES = {
    f"{module.__name__.removeprefix('cases.')}/{name.removeprefix('case_')}": function
    for module in (suites, locks, delegations, mounts, data, namespace, sparse, restarts, space, sparse, exports, permissions, servers)
    for name, function in vars(module).items()
    if name.startswith("case_")
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SUBJECT|CASE", help="default: all")
    parser.add_argument("--list", action="store_true", help="name the cases")
    parser.add_argument("--kernel", choices=KERNELS, help="default: both")
    parser.add_argument("--program", type=Path, default=Path("target/release/fanfs"))
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 4), help="cases at a time")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def select(words: list[str]) -> list[str]:
    def names_for(word: str) -> list[str]:
        names = [name for name in CASES if word in (name, *name.split("/"))]
        return names or sys.exit(f"no subject or case is called {word!r}; --list names them")

    return list(dict.fromkeys(name for word in words for name in names_for(word))) or list(CASES)


def run_case(name: str, kernel: str, program: Path) -> bool:
    home = Path(tempfile.mkdtemp(prefix="fanfs-test.", dir="/var/tmp"))
    home.chmod(0o755)
    inside = [sys.executable, "-B", __file__, name, f"--kernel={kernel}", f"--program={program}", f"--inside={home}"]
    start = time.monotonic()
    with (home / "case.log").open("w") as log:
        command = [str(SCRIPTS / "lab"), *inside]
        try:
            status = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=CASE_SECONDS_MAX
            ).returncode
        except subprocess.TimeoutExpired:
            print(f"no end within {CASE_SECONDS_MAX} s", file=log)
            status = 1

    report = [f"{'FAIL' if status else 'ok':4} {kernel:4} {name} ({time.monotonic() - start:.0f} s)"]
    report += [line for path in home.glob("report") for line in path.read_text().splitlines()]
    if status:
        for path in sorted(home.glob("*.log")):
            report += [f"--- {path}", *path.read_text(errors="replace").splitlines()[-LOG_LINES:]]
    else:
        shutil.rmtree(home)
    print("\n".join(report) + "\n", end="", flush=True)
    return status == 0


def main() -> None:
    arguments = parse_arguments()
    names = select(arguments.names)
    program = arguments.program.resolve()
    if arguments.list:
        print(*names, sep="\n")
        return
    if arguments.inside:
        CASES[names[0]](Lab(arguments.inside, program, arguments.kernel))
        return
    if os.geteuid() != 0 or not os.access(program, os.X_OK):
        sys.exit(f"these tests need root and the program {program}; `scripts/test kernel` sees to both")

    subprocess.run([SCRIPTS / "setup"], check=True, stdout=subprocess.DEVNULL)
    kernels = [arguments.kernel] if arguments.kernel else KERNELS
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = [(name, kernel) for name in names for kernel in kernels]
        results = list(pool.map(lambda run: run_case(run[0], run[1], program), runs))
    print(f"kernel: {results.count(True)} passed, {results.count(False)} failed")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
