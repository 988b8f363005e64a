"""A stock kernel under QEMU, with one shell that keeps its directory and open files between commands."""

import base64
import os
import re
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .checks import expect
from .cluster import MDS_HOST
from .lab import SCRIPTS, Lab

AGENT = Path(__file__).with_name("agent.sh")
COMMAND_SECONDS_MAX = 180


class Client:
    """A Linux guest. `agent.sh` has the shell functions that commands may use."""

    def __init__(self, lab: Lab, number: int = 1, disk: Path | None = None) -> None:
        self.interface = f"guest{number}"
        with socket.create_server((MDS_HOST, 0)) as listener:
            agent = shlex.join(["bash", str(AGENT), MDS_HOST, str(listener.getsockname()[1])])
            # No time limit of its own: it ends with the case.
            options = ["-k", lab.kernel, "-n", str(number), "-m", "1024", "-t", "0"]
            options += ["-d", str(disk)] if disk else []
            environment = {**os.environ, "GUEST_CONSOLE": str(lab.home / f"guest{number}.log")}
            command = [str(SCRIPTS / "guest"), *options, agent]
            self.process = subprocess.Popen(command, env=environment, start_new_session=True)
            listener.settimeout(COMMAND_SECONDS_MAX)
            self.socket, self.spare_socket = listener.accept()[0], listener.accept()[0]
        self.replies = self.socket.makefile()
        self.run(f"cp {lab.home}/a {lab.home}/b /run && cd /")

    def cut_power(self) -> None:
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        subprocess.run(["ip", "link", "del", self.interface], check=True)

    def attempt(self, command: str, seconds: float = COMMAND_SECONDS_MAX) -> tuple[int, str]:
        """The exit status and the output of a command."""
        self.socket.settimeout(seconds)
        self.socket.sendall(base64.b64encode(command.encode()) + b"\n")
        try:
            status, _, output = self.replies.readline().partition(" ")
        except TimeoutError:
            raise AssertionError(f"no end within {seconds} s: {command}\n{self.kernel_stacks()}") from None
        assert status, f"the guest died during: {command}"
        return int(status), base64.b64decode(output).decode(errors="replace").strip()

    def kernel_stacks(self) -> str:
        self.spare_socket.settimeout(30)
        with suppress(OSError):
            self.spare_socket.sendall(b"\n")
            return self.spare_socket.makefile().read()
        return "the guest does not answer"

    def run(self, command: str) -> str:
        status, output = self.attempt(command)
        assert status == 0, f"status {status} from `{command}`: {output[-500:]}"
        return output

    def prints(self, command: str, wanted: object) -> None:
        expect(self.run(command), str(wanted), f"output of `{command}`")

    def fails(self, command: str, pattern: str) -> None:
        status, output = self.attempt(command)
        is_right = status != 0 and re.search(pattern, output)
        assert is_right, f"`{command}` should fail with {pattern!r}, but gave {status}: {output[-500:]}"

    def python(self, code: str) -> str:
        return self.run(python_command(code))

    def mount(self, options: str = "vers=4.2", path: str = "/", host: str = MDS_HOST) -> "Client":
        self.run(mount_command(options, path, host))
        return self

    def unmount(self) -> None:
        self.run("cd / && umount /mnt")

    def forget_layouts(self) -> None:
        """Keeps the layout driver from loading, as on a kernel built without it. Call it before the first mount."""
        self.run("/run/modprobe nfsv4 && echo /bin/false >/proc/sys/kernel/modprobe")

    @contextmanager
    def background(self, command: str) -> Iterator[None]:
        """Runs a command beside the block, and expects it to succeed. /run/stop appears as the block ends."""
        job = self.run(f"rm -f /run/stop; ({command}) >/run/background 2>&1 & echo $!")
        yield
        self.run(f"touch /run/stop; wait {job} || {{ cat /run/background; false; }}")

    @contextmanager
    def holding(self, path: str, sample: str) -> Iterator[None]:
        """Keeps a new file open during the block, written and flushed by fdatasync alone.

        That sends no LAYOUTCOMMIT, so only the data servers know the size. Afterwards the writer adds
        `end` through the same descriptor.
        """
        writer = f"""
file = os.open({path!r}, os.O_CREAT | os.O_WRONLY, 0o644)
os.write(file, open("/run/{sample}", "rb").read())
os.fdatasync(file)
open("/run/held", "w").close()
while not os.path.exists("/run/stop"):
    time.sleep(0.2)
os.write(file, b"end")
os.close(file)"""
        with self.background(python_command(writer)):
            self.run("until [ -e /run/held ] || ! kill -0 $!; do sleep 0.2; done; cat /run/background; rm /run/held")
            yield


def mount_command(options: str = "vers=4.2", path: str = "/", host: str = MDS_HOST) -> str:
    return f"mount -t nfs -o {options},retry=0 {host}:{path} /mnt && cd /mnt"


def python_command(code: str) -> str:
    return shlex.join(["/usr/bin/python3", "-S", "-c", f"import os, time\n{code}"])
