"""The private network and scratch directory of one case."""

import os
import random
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SCRIPTS = ROOT / "scripts/lab"
CACHE = Path(os.environ.get("LAB_CACHE", "/var/cache/nfs-lab"))
MIB = 1 << 20
SAMPLE_BYTES = 16 * MIB


def unpacked(package: str) -> Path:
    """The files of a Debian package that `scripts/lab/setup` unpacks instead of installing."""
    return CACHE / package


class Lab:
    """One case's surroundings. Two files of seeded random bytes, `a` and `b`, are in `home` and each guest's /run."""

    def __init__(self, home: Path, program: Path, kernel: str) -> None:
        self.home = home
        self.program = program
        self.kernel = kernel
        for name in "ab":
            (home / name).write_bytes(random.Random(name).randbytes(SAMPLE_BYTES))

    def report(self, line: str) -> None:
        """Adds a line that is shown under the case's result, also when it passes."""
        with (self.home / "report").open("a") as report:
            print(f"          {line}", file=report)

    def shell(self, command: str) -> None:
        subprocess.run(["bash", "-ec", command], check=True, cwd=self.home)

    def mount_disk(self, directory: Path, mebibytes: int) -> None:
        """Puts a small file system of its own under `directory`."""
        image = f"{directory}.image"
        self.shell(f"mkfs.ext4 -q -b 4096 -m 0 {image} {mebibytes}M; mount -o loop {image} {directory}")
