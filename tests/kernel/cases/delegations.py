"""What delegations save, and that they hide nothing from other clients."""

from collections import Counter

from harness.checks import until
from harness.client import Client, python_command
from harness.cluster import Cluster
from harness.lab import Lab

FILES = 100
# Calls that a step makes once, for its directory or a device, spread over the files.
OVERHEAD_MAX = 0.3
MAKE_ARCHIVE = python_command(f"""
os.mkdir("/run/set")
for n in range({FILES}):
    open(f"/run/set/{{n}}", "wb").write(os.urandom(20000))
os.system("tar cf /run/set.tar -C /run set")""")
READ_ALL = python_command(f"for n in range({FILES}): open(f'set/{{n}}', 'rb').read()")
# As if the data set were larger than memory. Inodes stay.
DROP_PAGES = "echo 1 >/proc/sys/vm/drop_caches"
OPERATIONS = "Open Close SetAttr LayoutGet LayoutCommit LayoutReturn DelegReturn GetAttr".split()


def tally(cluster: Cluster) -> Counter[str]:
    counts = Counter({op: cluster.mds.metric("fanfs_mds_operations_total", op=op) for op in OPERATIONS})
    counts["MDS"] = cluster.mds.metric("fanfs_mds_compound_seconds_count")
    counts["DS"] = sum(node.metric("fanfs_ds_calls_total") for node in cluster.data_servers)
    return counts


def case_calls_per_file(lab: Lab) -> None:
    """Prints the counts in docs/reference/performance.md."""
    cluster = Cluster(lab)
    # Linux returns idle delegations as it renews its lease, which would make the counts depend on speed.
    cluster.mds.config["mds"]["lease"] = "600s"
    cluster.start()
    client = Client(lab).mount()
    client.run(MAKE_ARCHIVE)

    def step(name: str, command: str, calls_max: int) -> None:
        before = tally(cluster)
        client.run(command)
        counts = {what: count / FILES for what, count in (tally(cluster) - before).items()}
        lab.report(f"{name}: " + ", ".join(f"{what} {count:.1f}" for what, count in counts.items() if count > 0.05))
        assert counts.get("MDS", 0) <= calls_max + OVERHEAD_MAX, f"calls per file for {name}: {counts}"

    is_old = lab.kernel in ("5.10", "6.1")
    # Later kernels need no call of its own to return a layout as they close a file.
    for_layout = 1 if lab.kernel == "5.10" else 0
    step("untar", "tar xf /run/set.tar", 5 + for_layout)
    client.unmount()
    for options, for_times in ("vers=4.2", 1), ("vers=4.2,noatime", 0):
        client.mount(options)
        step(f"{options}, first epoch", READ_ALL, 2 + for_layout if is_old else 1)
        step(f"{options}, second epoch", f"{DROP_PAGES} && {READ_ALL}", 2 if is_old else for_times)
        step(f"{options}, third epoch", f"{DROP_PAGES} && {READ_ALL}", for_times)
        step(f"{options}, unmount", "cd / && umount /mnt", 1)


def case_others_see_through_a_delegation(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    holder, other = Client(lab, 1).mount(), Client(lab, 2).mount("vers=4.2,noac")

    def holder_is_asked() -> int:
        """A holder that is slow to answer is recalled instead, which must show the same."""
        log = holder.run("log=$(mktemp -p .) && echo one >$log && exec 3>>$log && echo two >&3 && echo $log")
        other.prints(f"stat -c %s {log}", 8)
        other.prints(f"cat {log}", "one\ntwo")
        holder.run("exec 3>&-")
        return cluster.mds.metric("fanfs_mds_callbacks_total", op="GetAttr", status="Ok")

    until(holder_is_asked, "the holder answers a CB_GETATTR")

    holder.run("touch dated && cp -p --attributes-only /usr/bin/true dated && touch -d @1500000000.5 dated")
    other.prints("cat dated && stat -c %.1Y dated", "1500000000.5")

    other.run("echo old >shared")
    holder.prints("cat shared shared", "old\nold")
    other.run("echo newer >shared")
    holder.prints("cat shared", "newer")
