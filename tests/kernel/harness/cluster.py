"""fanfs servers, driven only as an admin would: by configuration files, signals, commands and HTTP."""

import json
import os
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

from .checks import expect, until
from .lab import MIB, Lab

Json = dict[str, Any]

MDS_HOST = "192.0.2.1"
CLIENTS = "192.0.2.0/24"
# The shortest there is, so that a small file reaches every server.
STRIPE_BYTES = 2 * MIB


def http_get(address: str, path: str) -> str | None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}", timeout=10) as response:
            return str(response.read().decode())
    except OSError:
        return None


def samples(admin: str, name: str, **labels: str) -> list[int]:
    lines = [line for line in (http_get(admin, "/metrics") or "").splitlines() if line.startswith(name)]
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    return [int(float(line.split()[-1])) for line in lines if all(part in line for part in wanted)]


def io_bytes(admin: str, op: str, route: str) -> int:
    counts = samples(admin, "fanfs_io_bytes_total", op=op, route=route)
    assert counts, f"{admin} does not count {route} {op} bytes"
    return sum(counts)


class Node:
    """One process. Changes to `config` and `wrapper` apply from its next start."""

    process: "subprocess.Popen[bytes]"

    def __init__(self, lab: Lab, name: str, config: Json) -> None:
        self.name = name
        self.program = lab.program
        self.directory = lab.home / name
        self.file = lab.home / f"{name}.yaml"
        self.log = lab.home / f"{name}.log"
        self.config: Json = {"name": name, "secret_file": "secret", **config}
        self.wrapper: list[str] = []
        self.directory.mkdir()

    def spawn(self) -> None:
        self.file.write_text(json.dumps(self.config, indent=2))
        with self.log.open("a") as log:
            command = [*self.wrapper, str(self.program), "serve", "--config", str(self.file)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def is_ready(self) -> bool:
        expect(self.process.poll(), None, f"exit status of {self.name}")
        return http_get(self.config["admin"], "/ready") is not None

    def metric(self, name: str, **labels: str) -> int:
        return sum(samples(self.config["admin"], name, **labels))

    def io_bytes(self, op: str) -> int:
        return io_bytes(self.config["admin"], op, "proxied" if "mds" in self.config else "direct")


class Cluster:
    """A metadata server on the lab's first address, and data servers with one drive each on the next."""

    def __init__(self, lab: Lab, data_servers: int = 3, host_format: str = "192.0.2.{}", copies: int = 1) -> None:
        self.lab = lab
        (lab.home / "secret").touch(0o600)
        (lab.home / "secret").write_text(os.urandom(32).hex())
        host = host_format.format(1)
        mds = {
            "listen": f"{host}:2049",
            "store": "mds",
            "lease": "20s",
            "exports": [{"path": "/", "clients": [CLIENTS], "access": "rw", "root_squash": False}],
            "policies": [{"path": "/", "stripe": STRIPE_BYTES, "copies": copies}],
        }
        self.mds = Node(lab, "mds", {"admin": f"{host}:9049", "mds": mds})
        self.data_servers = []
        for number in range(1, data_servers + 1):
            name, own = f"ds{number}", host_format.format(number + 1)
            ds = {"listen": f"{own}:2050", "join": [f"{host}:9049"], "drives": [name]}
            self.data_servers.append(Node(lab, name, {"admin": f"{own}:9049", "ds": ds}))
        self.nodes = [self.mds, *self.data_servers]

    def start(self, *nodes: Node) -> "Cluster":
        """Starts nodes. This and the next two act on every node if none is named."""
        for node in nodes or self.nodes:
            node.spawn()
        until(lambda: all(node.is_ready() for node in nodes or self.nodes), "the servers are ready")
        return self

    def crash(self, *nodes: Node) -> None:
        for node in nodes or self.nodes:
            node.process.kill()
        for node in nodes or self.nodes:
            node.process.wait()

    def restart(self, *nodes: Node) -> None:
        for node in nodes or self.nodes:
            node.process.terminate()
        for node in nodes or self.nodes:
            expect(node.process.wait(60), 0, f"exit status of {node.name} after SIGTERM")
        self.start(*nodes)
        self.await_health("ok")

    def ask(self, *words: str) -> Json:
        environment = {**os.environ, "FANFS_CONFIG": str(self.mds.file)}
        command = [str(self.lab.program), *words, "--json"]
        answer: Json = json.loads(subprocess.check_output(command, env=environment, timeout=60))
        return answer

    def begin(self, *words: str) -> "subprocess.Popen[bytes]":
        """Runs a command as `ask` does, without waiting for the answer."""
        command = [str(self.lab.program), *words, "--config", str(self.mds.file)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def settle(self) -> None:
        self.ask("wait", "--timeout", "55s")

    def holders(self, path: str) -> list[set[str]]:
        return [{copy["node"] for copy in segment["copies"]} for segment in self.segments(path)]

    def await_health(self, *wanted: str) -> None:
        until(lambda: self.ask("status")["health"] in wanted, f"health is {' or '.join(wanted)}")

    def segments(self, path: str) -> list[Json]:
        return list(self.ask("info", path)["segments"])

    def await_sealed(self, path: str) -> None:
        until(lambda: {segment["sealed"] for segment in self.segments(path)} == {True}, f"{path} is sealed")

    def expect_nothing_proxied(self) -> None:
        expect([self.mds.io_bytes(op) for op in ("read", "write")], [0, 0], "bytes through the metadata server")

    def objects(self, sample: str) -> dict[int, Path]:
        """The files on the drives that hold a whole segment of a sample, by the segment's index."""
        data = (self.lab.home / sample).read_bytes()
        segments = [data[start : start + STRIPE_BYTES] for start in range(0, len(data), STRIPE_BYTES)]
        found = {}
        for path in (path for node in self.data_servers for path in node.directory.rglob("*")):
            # The servers may be deleting as we look.
            with suppress(FileNotFoundError):
                if path.is_file() and STRIPE_BYTES <= path.stat().st_size < 2 * STRIPE_BYTES:
                    content = path.read_bytes()
                    found.update({index: path for index, segment in enumerate(segments) if segment in content})
        return found
