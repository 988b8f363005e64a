"""That `fanfs bench` is no kinder to a server than Linux is."""

import re
import subprocess
from collections import Counter
from collections.abc import Callable

from harness.client import Client, python_command
from harness.cluster import MDS_HOST, Cluster, http_get
from harness.lab import Lab

FILES = 200
SMALL_FILE_BYTES = 110 << 10
# What a step sends only once, such as the calls of a mount, spread over the files.
DIFFERENCE_MAX = 0.25
EACH = f"for n in range({FILES}):"
# Each workload, and what a program does that it stands for. Linux begins each with an empty cache of inodes, but for
# the removal, which finds the names that a `stat` has looked up.
PROGRAMS = {
    "create": f"os.mkdir('empty')\n{EACH} os.close(os.open(f'empty/{{n}}', os.O_CREAT | os.O_WRONLY))",
    "list": "for entry in os.scandir('empty'): entry.stat()",
    "stat": f"{EACH} os.stat(f'empty/{{n}}')",
    "remove": f"{EACH} os.unlink(f'empty/{{n}}')",
    "small-write": f"""os.mkdir('small')
{EACH}
    fd = os.open(f'small/{{n}}', os.O_CREAT | os.O_WRONLY)
    os.write(fd, bytes({SMALL_FILE_BYTES}))
    os.fsync(fd)
    os.close(fd)""",
    "small-read": f"{EACH} os.read(fd := os.open(f'small/{{n}}', os.O_RDONLY), {SMALL_FILE_BYTES}), os.close(fd)",
}
COUNTER = re.compile(r'^fanfs_(mds_operations|ds_calls)_total{.*?\b(?:op|procedure)="(\w+)".*} (\d+)$', re.MULTILINE)


def tally(cluster: Cluster) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in cluster.nodes:
        for family, name, count in COUNTER.findall(http_get(node.config["admin"], "/metrics") or ""):
            counts[name if family == "mds_operations" else f"{name} at a data server"] += int(count)
    return counts


def per_file(cluster: Cluster, step: Callable[[], object]) -> dict[str, float]:
    before = tally(cluster)
    step()
    return {name: count / FILES for name, count in (tally(cluster) - before).items()}


def case_the_generator_sends_what_linux_does(lab: Lab) -> None:
    """The generator follows Linux 6.12. Older kernels send more, so for them it must only send no more than they do."""
    cluster = Cluster(lab, data_servers=1)
    # Linux returns idle delegations as it renews its lease, which would make the counts depend on speed.
    cluster.mds.config["mds"]["lease"] = "600s"
    cluster.start()
    client = Client(lab).mount()

    def run_program(workload: str) -> None:
        client.run(python_command(PROGRAMS[workload]))
        if workload != "stat":
            # This returns the delegations, as a data set of more than 5,000 files would.
            client.unmount()
            client.mount()

    def run_generator(workload: str) -> None:
        options = f"--keep run --files {FILES} --small-files {FILES} --once --duration 1h --depth 1 -w {workload}"
        subprocess.run([lab.program, "bench", MDS_HOST, *options.split()], check=True, stdout=subprocess.DEVNULL)

    differences = []
    for workload in PROGRAMS:
        linux, ours = per_file(cluster, lambda: run_program(workload)), per_file(cluster, lambda: run_generator(workload))
        lab.report(f"{workload}: " + ", ".join(f"{name} {count:.0f}" for name, count in linux.items() if count > 0.5))
        names = linux.keys() | ours.keys() if lab.kernel == "6.12" else {"Sequence"}
        for name in sorted(names):
            excess = ours.get(name, 0) - linux.get(name, 0)
            if excess > DIFFERENCE_MAX or lab.kernel == "6.12" and -excess > DIFFERENCE_MAX:
                differences.append(f"{workload}: {name} {linux.get(name, 0)} from Linux, {ours.get(name, 0)} from the generator")
    assert not differences, "\n".join(differences)
