"""What delegations save, and that they hide nothing from other clients."""

from harness.checks import expect
from harness.client import Client, python_command
from harness.cluster import Cluster
from harness.lab import Lab

FILES = 100
READ_ALL = python_command(f"for n in range({FILES}): open(f'set/{{n}}', 'rb').read()")
MAKE_ARCHIVE = f"mkdir /run/set && (cd /run && for n in $(seq 0 {FILES - 1}); do head -c 20000 a >set/$n; done; tar cf set.tar set)"


def calls_per_file(cluster: Cluster, client: Client, command: str) -> float:
    before = cluster.mds.metric("fanfs_mds_compound_seconds_count")
    client.run(command)
    return (cluster.mds.metric("fanfs_mds_compound_seconds_count") - before) / FILES


def case_calls_per_file(lab: Lab) -> None:
    """Prints the counts in docs/performance.md. The bounds leave room for lease renewals and folders."""
    cluster = Cluster(lab).start()
    client = Client(lab).mount()
    client.run(MAKE_ARCHIVE)
    counts = {"untar": calls_per_file(cluster, client, "tar xf /run/set.tar")}
    client.unmount()
    client.mount()
    for name in ("first pass", "second pass", "third pass"):
        counts[name] = calls_per_file(cluster, client, READ_ALL)
    counts["unmount"] = calls_per_file(cluster, client, "cd / && umount /mnt")
    lab.report(f"calls to the metadata server per file: {counts}")
    first_pass, second_pass = (1, 0) if lab.kernel == "6.12" else (2, 2)
    bounds = {"untar": 7, "first pass": first_pass, "second pass": second_pass, "third pass": 0, "unmount": 1}
    expect({name: count for name, count in counts.items() if count > bounds[name] + 0.3}, {}, "counts above their bounds")


def case_others_see_through_a_delegation(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    holder, other = Client(lab, 1).mount(), Client(lab, 2).mount("vers=4.2,noac")
    holder.run("echo one >log && exec 3>>log && echo two >&3")
    other.prints("stat -c %s log", 8)
    assert cluster.mds.metric("fanfs_mds_callbacks_total", op="GetAttr", status="Ok"), "the holder was not asked"
    other.prints("cat log", "one\ntwo")
    holder.run("exec 3>&-")

    holder.run("touch dated && cp -p --attributes-only /usr/bin/true dated && touch -d @1500000000.5 dated")
    other.prints("cat dated && stat -c %.1Y dated", "1500000000.5")

    other.run("echo old >shared")
    holder.prints("cat shared shared", "old\nold")
    other.run("echo newer >shared")
    holder.prints("cat shared", "newer")
