"""The Debian package under a real systemd, following docs/admin/install.md. It needs Debian's systemd and dpkg-dev."""

import shlex
import subprocess

from harness.checks import expect, until
from harness.client import Client
from harness.cluster import CLIENTS, samples
from harness.lab import ROOT, Lab

HOST = "192.0.2.101"
# The guest's files are this machine's, so systemd gets an overlay of them, without this machine's services.
BOOT = """
set -e
/run/modprobe overlay
for part in / /usr; do
    mkdir -p /run/root /run/upper$part/files /run/upper$part/work
    mount -t overlay -o lowerdir=$part,upperdir=/run/upper$part/files,workdir=/run/upper$part/work over /run/root$part
done
cd /run/root
mkdir -p nvme0 old
for directory in run nvme0 etc/systemd/system usr/lib/systemd/system-generators usr/lib/systemd/system/*.target.wants; do
    mount -t tmpfs -o mode=755 empty $directory
done
mount --bind /dev dev
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
pivot_root . old
umount --lazy old
exec env container=lab /usr/lib/systemd/systemd --unit=basic.target"""
# An empty database spares dpkg from reading this machine's, and from running its triggers.
DPKG = "dpkg --admindir=/run/dpkg --force-depends"


def case_package_under_systemd(lab: Lab) -> None:
    make = [str(ROOT / "packaging/make-deb"), str(lab.program), str(lab.home)]
    package = subprocess.check_output(make, text=True).strip()
    client = Client(lab)
    holder = client.run(f"unshare --pid --mount --fork bash -c {shlex.quote(BOOT)} >/dev/console 2>&1 & echo $!")

    def on_server(command: str) -> str:
        systemd = f"$(cat /proc/{holder}/task/{holder}/children)"
        return f"nsenter --pid --mount --target {systemd} bash -ec {shlex.quote(command)}"

    def show(name: str) -> str:
        return client.run(on_server(f"systemctl show --value -p {name} fanfs"))

    until(lambda: client.attempt(on_server("systemctl start systemd-journald"))[0] == 0, "systemd runs")
    client.run(on_server(f"mkdir /run/dpkg; {DPKG} --install {package}; systemd-analyze --man=no verify fanfs.service"))
    client.run(on_server(f"{DPKG} --listfiles fanfs | grep man5/fanfs.yaml.5.gz"))
    client.run(
        on_server(
            f"""cd /run; fanfs init cluster --mds {HOST} --ds {HOST} --drive /nvme0 --allow {CLIENTS}
            cp cluster/{HOST}/* /etc/fanfs/
            chown fanfs: /nvme0
            mkdir /etc/systemd/system/fanfs.service.d
            printf '[Service]\\nWatchdogSec=20\\nLimitCORE=0\\n' >/etc/systemd/system/fanfs.service.d/test.conf
            systemctl enable --now fanfs || {{ journalctl --no-pager -n 9; false; }}"""
        )
    )
    until(lambda: show("StatusText") == "serving", "the unit serves")
    expect(samples(f"{HOST}:9049", "fanfs_ds_engine", engine="io_uring"), [1], "whether io_uring is in use")
    first = show("MainPID")
    client.prints(on_server(f"stat -c %U /proc/{first}"), "fanfs")
    client.fails(on_server("setpriv --reuid 1000 --regid 1000 --clear-groups cat /etc/fanfs/secret"), "denied")
    client.mount(host=HOST).run("put a f count=4 && cmp <(direct f) <(head -c 4M /run/a)")

    client.fails(on_server("echo 'nmae: x' >>/etc/fanfs/fanfs.yaml; systemctl reload fanfs"), "failed")
    client.run(on_server("sed -i /nmae/d /etc/fanfs/fanfs.yaml; systemctl reload fanfs"))
    until(lambda: "reloaded" in client.run(on_server("journalctl -u fanfs -o cat")), "the server has reloaded")
    client.run("sleep 20")
    expect(show("MainPID"), first, "the process that has fed the watchdog")

    client.run(on_server(f"kill -STOP {first}"))
    until(lambda: show("NRestarts") == "1" and show("SubState") == "running", "the watchdog has restarted it")
    client.run("cmp <(direct f) <(head -c 4M /run/a)")
    client.unmount()

    client.run(on_server(f"{DPKG} --purge fanfs; test -s /etc/fanfs/secret -a -s /nvme0/identity -a ! -e /proc/{first}"))
    expect(show("ActiveState"), "inactive", "the unit after a purge")
