"""Who may mount what, and as whom."""

from harness.client import Client, mount_command
from harness.cluster import CLIENTS, Cluster, Json
from harness.job import job
from harness.lab import Lab

from .live import reload

REFUSED = "denied|not permitted|No such file"


def case_export_options(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1).start()
    client = Client(lab).mount()
    client.run("mkdir -p projects/shared/open && chmod 777 projects/shared/open && put a projects/shared/f")
    client.run("echo text >outside && (umask 077; echo text >projects/shared/private)")
    client.unmount()

    def export(**options: object) -> None:
        entry: Json = {"path": "/", "clients": [CLIENTS]}
        cluster.mds.config["mds"]["exports"] = [entry | options]
        cluster.restart(cluster.mds)

    # The defaults: read-only, root squashed, privileged ports only.
    export()
    client.fails(mount_command("vers=4.2,noresvport"), REFUSED)
    client.mount().run("cd projects/shared && same f /run/a")
    client.fails("touch open/f", "Read-only")
    client.fails("cat private", "Permission denied")
    client.unmount()

    export(access="rw", secure=False)
    client.mount("vers=4.2,noresvport").run("cd projects/shared && put b open/root && same open/root /run/b")
    client.prints("user 1000 'touch open/user' && stat -c %u:%g open/root open/user", "65534:65534\n1000:1000")
    client.fails("put b f", "Permission denied")
    client.unmount()

    export(path="/projects/shared", access="rw", all_squash=True, anonuid=70, anongid=80)
    client.mount(path="/projects/shared").run("same f /run/a")
    client.prints("user 1000 'touch open/all' && stat -c %u:%g open/all", "70:80")
    client.unmount()
    client.mount().prints("ls", "projects")
    client.fails("cat outside", REFUSED)
    client.fails("touch beside", "Read-only|denied")
    client.unmount()

    export(clients=["192.0.2.102"], access="rw")
    client.fails(mount_command(), REFUSED)


def case_exports_change_under_open_files(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    client, exports = Client(lab).mount(), cluster.mds.config["mds"]["exports"]
    client.run("mkdir team && put a team/private && chmod 600 team/private && put a team/log && put b kept")
    client.run("exec 3<team/private 4<>team/log && cmp -n 4096 - /run/a <&3")
    client.run("dd if=/run/b bs=4k count=1 conv=fsync,notrunc status=none >&4")

    # Each of these revokes every layout, which neither a writer nor a reader may notice.
    reader = "until [ -e /run/stop ]; do direct kept | cmp - /run/b || exit; done"
    with client.holding("held", "a"), client.background(reader):
        exports.append({"path": "/team", "clients": [CLIENTS], "access": "rw", "root_squash": False})
        reload(cluster.mds)
        client.run("sleep 1 && dd if=/run/b bs=4k skip=1 count=1 conv=fsync,notrunc status=none >&4")
    client.run("cold && cat /run/a <(printf end) | cmp - held && cmp -n 8192 team/log /run/b")
    with job(lab, client, "a deeper export is narrowed"):
        exports[-1] = {"path": "/team", "clients": [CLIENTS]}
        reload(cluster.mds)
        client.run("sleep 1")

    client.fails("dd if=/run/a bs=4k count=1 conv=fsync,notrunc status=none >&4", "denied|Input/output")
    client.fails("cold && cat <&3 >/dev/null", "denied|Input/output")
    client.run("exec 3<&- 4>&-; cmp -n 8192 team/log /run/b")


def case_writers_outlast_their_export(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    client, exports = Client(lab).mount(), cluster.mds.config["mds"]["exports"]
    team = {"path": "/team", "clients": [CLIENTS], "access": "rw", "root_squash": False}
    client.run("mkdir team")

    # Each change gives the open file a second handle, through which the same user reads it.
    for name, changed in [("added", [*exports, team]), ("removed", [*exports])]:
        with client.holding(f"team/{name}", "a"):
            exports[:] = changed
            reload(cluster.mds)
            client.run(f"sleep 1 && cold && cmp team/{name} /run/a")
            # This ends the writer's handles, so that its next write needs a redirect.
            exports.append({"path": "/elsewhere", "clients": [CLIENTS]})
            reload(cluster.mds)
            client.run("sleep 1")
        client.run(f"cold && cat /run/a <(printf end) | cmp - team/{name}")
