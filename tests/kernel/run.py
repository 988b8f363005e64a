"""Runs fanfs against Debian's stock NFS clients. It needs root; `scripts/test kernel` is the usual way in.

Each case runs in a private network that ends with it and takes its servers, guests and mounts along.
A guest takes seconds to boot, so a case makes several checks with one. Every case is meant to pass on
every kernel, but to save time most run on only one unless --kernel asks for more. 5.10 and 7.3 are
fetched only for a run that asks for them.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from cases import availability, buckets, closing, data, delegations, exports, faults, directories, generator, live, locks
from cases import monitoring, mounts, namespace, package, permissions, policies, restarts, servers, space, sparse, suites, tiers
from cases import transfer, watch
from harness.lab import SCRIPTS, Lab

KERNELS = ["5.10", "6.1", "6.12", "7.3"]
# Those of Debian 12, which are all that a routine run needs.
BOTH = ["6.1", "6.12"]
KERNEL_SETS = {"both": BOTH, "all": KERNELS}
CASE_SECONDS_MAX = 600
LOG_LINES = 15
# The long ones come first, so that no core is left waiting at the end.
SUBJECTS = (
    *(suites, availability, package, live, faults, closing, directories, locks, restarts, sparse, buckets, tiers, transfer),
    *(data, watch, namespace, permissions, policies, delegations, space, exports, servers, mounts, monitoring, generator),
)
CASES = {
    f"{module.__name__.removeprefix('cases.')}/{name.removeprefix('case_')}": function
    for module in SUBJECTS
    for name, function in vars(module).items()
    if name.startswith("case_")
}
# What runs unless cases are named or --kernel is given: as much as fits into CI's time beside the builds.
ROUTINE = {
    "buckets/archived_files": ["6.12"],
    "closing/cp_until_the_tier_is_full": ["6.12"],
    "closing/overwrite_after_a_snapshot": ["6.12"],
    "closing/two_ranks_truncate_one_file": ["6.12"],
    "data/holes_and_truncation": ["6.12"],
    "data/lost_object_is_an_error": ["6.1"],
    "data/striping": BOTH,
    "exports/export_options": ["6.1"],
    "exports/exports_change_under_open_files": ["6.12"],
    "exports/writers_outlast_their_export": ["6.12"],
    "faults/a_data_server_fails": ["6.12"],
    "faults/copies_heal_and_move": ["6.1"],
    "directories/snapshot_and_quota": ["6.12"],
    "generator/the_generator_sends_what_linux_does": ["6.12"],
    "live/reload": ["6.12"],
    "locks/locks_exclude_other_clients": ["6.12"],
    "monitoring/dashboard_and_alerts": ["6.12"],
    "mounts/client_without_layouts": ["6.1"],
    "mounts/quickstart": ["6.1"],
    "namespace/access_times": ["6.12"],
    "permissions/xattrs_and_acls": ["6.12"],
    "policies/rules_follow_files": ["6.12"],
    "restarts/every_server_crashes": ["6.12"],
    "restarts/the_metadata_disk_is_replaced": ["6.12"],
    "servers/both_engines_without_root": ["6.1"],
    "space/full_drive": ["6.1"],
    "suites/fsx": ["6.12"],
    "suites/pjdfstest": ["6.12"],
    "tiers/local_writes_and_staged_reads": ["6.1"],
    "transfer/import_in_place": ["6.12"],
    "watch/who_keeps_a_job_waiting": ["6.12"],
}
assert ROUTINE.keys() <= CASES.keys()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SUBJECT|CASE", help="default: all but those on request")
    parser.add_argument("--list", action="store_true", help="name the cases and their kernels")
    parser.add_argument("--kernel", choices=[*KERNELS, *KERNEL_SETS], help="default: 6.1, 6.12 or both, by case")
    parser.add_argument("--program", type=Path, default=Path("target/release/fanfs"))
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 4), help="cases at a time")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def select(words: list[str]) -> list[str]:
    def names_for(word: str) -> list[str]:
        names = [name for name in CASES if word in (name, *name.split("/"))]
        return names or sys.exit(f"no subject or case is called {word!r}; --list names them")

    return list(dict.fromkeys(name for word in words for name in names_for(word))) or list(CASES)


def kernels_for(name: str, asked: str | None) -> list[str]:
    if asked:
        return KERNEL_SETS.get(asked, [asked])
    return ROUTINE.get(name, BOTH[-1:])


def processor_seconds() -> float:
    """What the lab has used so far. Its /proc shows its own processes only."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            ticks += sum(map(int, path.read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def run_case(name: str, kernel: str, program: Path) -> bool:
    home = Path(tempfile.mkdtemp(prefix="fanfs-test.", dir="/var/tmp"))
    home.chmod(0o755)
    inside = [sys.executable, "-B", __file__, name, f"--kernel={kernel}", f"--program={program}", f"--inside={home}"]
    seconds_max = CASE_SECONDS_MAX + (suites.FSX_SECONDS_MAX if CASES[name] is suites.case_fsx else 0)
    start = time.monotonic()
    with (home / "case.log").open("w") as log:
        command = [str(SCRIPTS / "lab"), *inside]
        try:
            status = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds_max
            ).returncode
        except subprocess.TimeoutExpired:
            print(f"no end within {seconds_max} s", file=log)
            status = 1

    times = [f"{time.monotonic() - start:.0f} s", *(path.read_text() for path in home.glob("cost"))]
    report = [f"{'FAIL' if status else 'ok':4} {kernel:4} {name} ({', '.join(times)})"]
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
        for name in names:
            print(name, *kernels_for(name, arguments.kernel), *["(on request)"] * (name not in ROUTINE))
        return
    if arguments.inside:
        CASES[names[0]](Lab(arguments.inside, program, arguments.kernel))
        (arguments.inside / "cost").write_text(f"{processor_seconds():.0f} s of CPU")
        return
    if os.geteuid() != 0 or not os.access(program, os.X_OK):
        sys.exit(f"these tests need root and the program {program}; `scripts/test kernel` sees to both")

    if not arguments.names and not arguments.kernel:
        names = [name for name in names if name in ROUTINE]
        print(f"leaving out {len(CASES) - len(names)} cases, which --kernel both includes", flush=True)
    runs = [(name, kernel) for name in names for kernel in kernels_for(name, arguments.kernel)]
    subprocess.run([SCRIPTS / "setup", *sorted({kernel for _, kernel in runs})], check=True, stdout=subprocess.DEVNULL)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(lambda run: run_case(run[0], run[1], program), runs))
    print(f"kernel: {results.count(True)} passed, {results.count(False)} failed")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
