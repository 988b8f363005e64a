"""Who may mount what, and as whom."""

from harness.client import Client, mount_command
from harness.cluster import CLIENTS, Cluster, Json
from harness.lab import Lab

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
