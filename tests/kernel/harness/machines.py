"""What a highly available cluster adds to the lab: a database, and machines with a network stack of their own."""

import shutil
import subprocess
from pathlib import Path

from .checks import until
from .cluster import Node
from .lab import ROOT, Lab

FLOATING_HOST = "192.0.2.20"
DATABASE_HOST = "192.0.2.8"


class Database:
    """Debian's PostgreSQL server. Use it in a `with`, since it leaves shared memory behind if it is killed."""

    url = f"postgresql://fanfs@{DATABASE_HOST}/postgres"

    def __init__(self, lab: Lab) -> None:
        self.directory = lab.home / "database"
        self.directory.mkdir()
        shutil.chown(self.directory, "nobody")
        self.run("initdb", "--no-sync", "--no-locale", "--auth=trust", "--username=fanfs")
        (self.directory / "pg_hba.conf").write_text("host all all 192.0.2.0/24 trust\n")

    def run(self, tool: str, *arguments: str) -> None:
        program = max(Path("/usr/lib/postgresql").glob(f"*/bin/{tool}"))
        command = [str(program), "-D", ".", *arguments]
        subprocess.run(command, check=True, cwd=self.directory, user="nobody", group="nogroup", stdout=subprocess.DEVNULL)

    def start(self) -> None:
        self.run("pg_ctl", "start", "--log=log", "--options", f"-h {DATABASE_HOST} -k {self.directory}")

    def crash(self) -> None:
        self.run("pg_ctl", "stop", "--mode=immediate")

    def __enter__(self) -> "Database":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.crash()


class Machine:
    """A network stack on a cable that can be pulled. `wrapper` puts a command on it."""

    def __init__(self, lab: Lab, number: int) -> None:
        self.lab = lab
        self.host = f"192.0.2.{10 + number}"
        self.port = f"machine{number}"
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"]).pid
        until(lambda: Path(f"/proc/{holder}/comm").read_text() == "sleep\n", "the machine has its own network")
        self.wrapper = ["nsenter", "--net", f"--target={holder}"]
        ip = " ".join([*self.wrapper, "ip"])
        lab.shell(
            f"""ip link add {self.port} mtu 9000 type veth peer name eth0 mtu 9000 netns {holder}
            ip link set {self.port} master lab0 up
            {ip} link set lo up; {ip} link set eth0 up; {ip} addr add {self.host}/24 dev eth0"""
        )

    def house(self, data_server: Node) -> None:
        """Puts a data server on this machine, from its next start."""
        data_server.wrapper = self.wrapper
        data_server.config["admin"], data_server.config["ds"]["listen"] = f"{self.host}:9049", f"{self.host}:2050"

    def run_keepalived(self) -> "Machine":
        """Runs keepalived with the project's keepalived.conf."""
        example = (ROOT / "config/keepalived.conf").read_text()
        file = self.lab.home / f"keepalived-{self.port}.conf"
        file.write_text(example.replace("10.0.0.2", self.host).replace("10.0.0.1/16", f"{FLOATING_HOST}/24"))
        files = [f"--use-file={file}", f"--pid={file}.pid", f"--vrrp_pid={file}.vrrp.pid"]
        command = [*self.wrapper, "keepalived", "--vrrp", "--dont-fork", "--log-console", "--no-syslog", *files]
        with file.with_suffix(".log").open("w") as log:
            subprocess.Popen(command, stdout=log, stderr=log)
        return self

    def has_the_address(self) -> bool:
        return f" {FLOATING_HOST}/" in subprocess.check_output([*self.wrapper, "ip", "-brief", "addr"], text=True)

    def cut_off(self) -> None:
        """Pulls the cable. The machine's packets vanish, so no peer is told that a connection has ended."""
        self.lab.shell(f"ip link set {self.port} nomaster")

    def reconnect(self) -> None:
        self.lab.shell(f"ip link set {self.port} master lab0")
