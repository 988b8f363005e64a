"""The ways to start fanfs and to mount it."""

import re
import subprocess

from harness.checks import expect, until
from harness.client import Client, mount_command
from harness.cluster import CLIENTS, MDS_HOST, Cluster, http_get, io_bytes
from harness.lab import MIB, SAMPLE_BYTES, Lab


def case_quickstart(lab: Lab) -> None:
    admin, log = f"{MDS_HOST}:9049", lab.home / "quickstart.log"

    def serve(directory: str) -> "subprocess.Popen[bytes]":
        command = [str(lab.program), "serve", directory, "--listen", MDS_HOST, "--allow", CLIENTS]
        with log.open("a") as output:
            server = subprocess.Popen(command, cwd=lab.home, stdout=output, stderr=output)
        until(lambda: http_get(admin, "/ready") is not None, "the server is ready")
        return server

    server = serve("new/volume")
    until(lambda: "mount -t nfs" in log.read_text(), "the mount command is printed")
    mount = re.findall(r"mount -t nfs .*?:/", log.read_text())[0]
    client = Client(lab)
    client.run(f"{mount} /mnt && cd /mnt")
    client.prints("stat -c %a .", 1777)
    client.run("put a f && user 1000 'cp /run/b g' && same f /run/a && same g /run/b")
    client.prints("stat -c %u f g | xargs", "0 1000")
    expect([io_bytes(admin, "write", route) // MIB for route in ("direct", "proxied")], [32, 0], "MiB written")

    server.terminate()
    expect(server.wait(60), 0, "exit status after SIGTERM")
    (lab.home / "new/volume").rename(lab.home / "moved")
    serve("moved")
    client.run("same f /run/a")


def case_versions_and_nconnect(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    client = Client(lab).mount("vers=4.1")
    client.run("put a f && same f /run/a")
    client.unmount()

    client.mount("vers=4.2,nconnect=4")
    client.run("same f /run/a && verified_fio randwrite 256k 1")
    client.run("seq 40 | xargs -P 8 -n 5 touch")
    client.prints("ls | wc -l", 42)
    client.prints(f"ss -Htn state established dst {MDS_HOST}:2049 | wc -l", 4)
    cluster.expect_nothing_proxied()
    client.unmount()
    until(lambda: cluster.ask("status")["clients"] == 0, "the client is forgotten")


def case_clients_are_spread_over_addresses(lab: Lab) -> None:
    """Nobody answers at the third address, so the mount that is sent there first goes on to the next."""
    cluster = Cluster(lab, data_servers=1)
    cluster.data_servers[0].config["ds"] |= {"listen": "0.0.0.0:2050", "advertise": ["192.0.2.2", "192.0.2.3", "192.0.2.4:2051"]}
    cluster.start()
    client, peers = Client(lab), "ss -Htn state established dport = 2050 | awk '{print $4}' | sort -u"
    for number, address in enumerate(["192.0.2.2", "192.0.2.3", "192.0.2.2"]):
        client.mount().run(f"put a {number} && same {number} /run/a")
        client.prints(peers, f"{address}:2050")
        client.unmount()
        until(lambda: not client.run(peers), "the client has left the data server")
    cluster.expect_nothing_proxied()


def case_ipv6(lab: Lab) -> None:
    lab.shell("for host in 1 2 3; do ip addr add 2001:db8::$host/64 dev lab0 nodad; done")
    cluster = Cluster(lab, data_servers=2, host_format="[2001:db8::{}]")
    cluster.mds.config["mds"]["exports"][0]["clients"] = ["2001:db8::/64"]
    cluster.start()
    client = Client(lab)
    client.run("ip addr add 2001:db8::101/64 dev eth0 nodad")
    client.mount(host="[2001:db8::1]")
    client.run("put a f && same f /run/a")
    cluster.expect_nothing_proxied()


def case_client_without_layouts(lab: Lab) -> None:
    cluster = Cluster(lab).start()
    direct, proxied = Client(lab, 1).mount(), Client(lab, 2)
    proxied.forget_layouts()
    proxied.mount()

    direct.run("put a f")
    proxied.run("same f /run/a && put b f")
    direct.run("same f /run/b")
    for op in ("read", "write"):
        assert cluster.mds.io_bytes(op) >= SAMPLE_BYTES, f"the metadata server counts what it proxies: {op}"

    # One write across a segment's end, with holes before and after it.
    proxied.run("(for f in g /run/model; do put a $f bs=5000 seek=419 count=1 && truncate -s 7M $f || exit; done)")
    proxied.run("same g /run/model")
    direct.prints("ls >/dev/null && sha256sum <g", proxied.run("sha256sum </run/model"))


def case_refusals_are_logged(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1).start()
    client = Client(lab).mount()
    client.run("mkdir open closed")
    client.unmount()

    def refuses(command: str, cause: str) -> None:
        client.fails(command, "mount")
        line = f"refused a mount from 192.0.2.101: {cause}"
        until(lambda: line in cluster.mds.log.read_text(), f"the log says `{line}`", 10)

    def export_to(address: str) -> None:
        cluster.mds.config["mds"]["exports"] = [{"path": "/open", "clients": [address]}]
        cluster.restart(cluster.mds)

    assert "refused a mount" not in cluster.mds.log.read_text(), "a good mount was logged as refused"
    export_to("192.0.2.101")
    refuses(mount_command("vers=4.2,noresvport"), "its source port")
    refuses(mount_command("vers=4.0"), "it asks for NFS version 4.0")
    refuses(mount_command("vers=3,tcp,nolock,port=2049,mountport=2049"), "it asks for NFS version 3")
    refuses(mount_command(path="/open/typo"), '"/open/typo" does not exist')
    refuses(mount_command(path="/closed"), '"/closed" does not exist, or is in no export')
    export_to("192.0.2.102")
    refuses(mount_command(), "no export lists this address")
