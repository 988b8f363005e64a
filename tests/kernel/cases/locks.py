"""Locks between clients, and state that outlives a server, a name or a client."""

from functools import partial

from harness.checks import expect, until
from harness.client import Client, python_command
from harness.cluster import Cluster
from harness.lab import Lab

COUNT_UNDER_FLOCK = "for i in $(seq 15); do flock n.lock bash -c 'read -r n <n; echo $((n + 1)) >n' || exit; done"
COUNT_IN_SQLITE = python_command(
    """import sqlite3
database = sqlite3.connect("db", timeout=150, isolation_level=None)
for _ in range(15):
    database.execute("update counter set n = n + 1")"""
)
HOLD_TEN_TO_TWENTY = python_command(
    """import fcntl
file = open("ranges", "w")
fcntl.lockf(file, fcntl.LOCK_EX, 10, 10)
open("/run/held", "w").close()
while not os.path.exists("/run/stop"):
    time.sleep(0.2)"""
)


def try_range(start: int) -> str:
    return python_command(f"import fcntl\nfcntl.lockf(open('ranges', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, 5, {start})")


def case_locks_exclude_other_clients(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    first, second = Client(lab, 1).mount(), Client(lab, 2).mount()
    first.run("echo 0 >n && touch n.lock")
    first.python("import sqlite3\nsqlite3.connect('db').executescript('create table counter (n); insert into counter values (0)')")
    with first.background(f"{COUNT_UNDER_FLOCK} && {COUNT_IN_SQLITE}"):
        second.run(f"({COUNT_UNDER_FLOCK}) && {COUNT_IN_SQLITE}")
    first.prints("cat n", 30)
    check = "print(*sqlite3.connect('db').execute('select * from counter, pragma_integrity_check').fetchone())"
    expect(second.python(f"import sqlite3\n{check}"), "30 ok", "the database")

    with first.background(HOLD_TEN_TO_TWENTY):
        first.run("until [ -e /run/held ]; do sleep 0.2; done")
        second.run(f"ls >/dev/null && {try_range(5)}")
        second.fails(try_range(6), "BlockingIOError")

    # Without a callback the waiter would still get its lock, half a minute later.
    first.run("exec 3>wanted && flock 3")
    denials = partial(cluster.mds.metric, "fanfs_mds_operations_total", op="Lock", status="Denied")
    notices = partial(cluster.mds.metric, "fanfs_mds_callbacks_total", op="NotifyLock", status="Ok")
    denials_before, notices_before = denials(), notices()
    with second.background("flock wanted true"):
        until(lambda: denials() > denials_before, "the waiter has asked")
        first.run("exec 3>&-")
    until(lambda: notices() > notices_before, "the waiter was told")


def case_state_outlives_a_restart_and_a_name(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    holder, other = Client(lab, 1).mount(), Client(lab, 2).mount()
    holder.run("put a unlinked && put b replaced && exec 3<unlinked 4<replaced 5>lock && flock 5 && rm unlinked")
    # Opened twice, so it is delegated, and the lock is known only to the client.
    holder.run("touch delegated && exec 6>delegated && flock 6")
    other.run("echo new >t && mv t replaced")
    other.prints("ls -A | xargs", "delegated lock replaced")

    cluster.crash(cluster.mds)
    cluster.start(cluster.mds)
    holder.run("cold && cmp - /run/a <&3 && cmp - /run/b <&4")
    for name in ("lock", "delegated"):
        expect(other.attempt(f"flock -n {name} true")[0], 1, f"flock on {name}")
    holder.run("exec 3<&- 4<&- 5>&- 6>&-")
    other.run("flock -n lock true")
    until(lambda: not cluster.objects("a") and not cluster.objects("b"), "the space is freed")


def case_silent_client_gives_way(lab: Lab) -> None:
    cluster = Cluster(lab)
    cluster.mds.config["mds"]["lease"] = "10s"
    cluster.start()
    silent, other = Client(lab, 1).mount(), Client(lab, 2).mount()
    silent.run("put a f && exec 3<>f && flock 3")
    lab.shell("ip link set guest1 nomaster")
    other.run("flock f dd if=/run/b of=f bs=1M conv=fsync,notrunc status=none")
    lab.shell("ip link set guest1 master lab0")
    # It still believes in its lock and its layouts, but can no longer write under them.
    silent.fails("dd if=/run/a bs=1M count=1 conv=fsync status=none >&3", "Input/output error")
    other.run("same f /run/b")
