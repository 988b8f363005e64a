"""Outside suites, which scripts/test installs. docs/reference/conformance.md has their full runs."""

import os
import re
import time

from harness.checks import expect
from harness.client import Client
from harness.cluster import Cluster
from harness.lab import CACHE, Lab

PROGRAMS = CACHE / "bin"
FSX_OPERATIONS = int(os.environ.get("FSX_OPERATIONS", 1000))
FSX_SEED = int(os.environ.get("FSX_SEED", 1))
FSX_SECONDS_MAX = 200 + FSX_OPERATIONS // 4
PJDFSTEST = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.05
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"""
# Long enough for five segments.
FSX = """
flen = 9000000
[weights]
close_open = 2
truncate = 2
fsync = 2
punch_hole = 2
posix_fallocate = 2
copy_file_range = 2
"""


def case_pjdfstest(lab: Lab) -> None:
    Cluster(lab).start()
    (lab.home / "pjdfstest.toml").write_text(PJDFSTEST)
    command = f"{PROGRAMS}/pjdfstest -c {lab.home}/pjdfstest.toml -p /mnt -s /dev/shm"
    output = Client(lab).mount().attempt(command, seconds=500)[1]
    unusual = "\n".join(line for line in output.splitlines() if not line.endswith((" ok", "skipped")))
    assert re.search(r" 0 failed.* 384 passed", output), unusual
    lab.report(output.splitlines()[-1])


def case_fsx(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    (lab.home / "fsx.toml").write_text(FSX)
    client = Client(lab).mount()
    command = f"{PROGRAMS}/fsx -f {lab.home}/fsx.toml -N {FSX_OPERATIONS} -S {FSX_SEED} -P /run /mnt/fsx"
    start = time.monotonic()
    status, output = client.attempt(command, seconds=FSX_SECONDS_MAX)
    rate = FSX_OPERATIONS / (time.monotonic() - start)
    (lab.home / "fsx.log").write_text(output)
    expect(status, 0, "exit status of fsx")
    lab.report(f"{FSX_OPERATIONS} operations with seed {FSX_SEED}, {rate:.0f} a second")
    cluster.expect_nothing_proxied()
