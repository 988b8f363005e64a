"""The POSIX rules for names, modes and times."""

import shutil

from harness.checks import until
from harness.client import Client
from harness.cluster import Cluster
from harness.lab import MIB, Lab


def case_posix_rules(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1).start()
    client = Client(lab).mount()
    for check in links, special_files, permissions, sticky_and_setgid, exclusive_create, renames, times, byte_names:
        client.run(f"mkdir -m 777 /mnt/{check.__name__} && cd /mnt/{check.__name__}")
        check(client)

    tree = "cold && find /mnt -printf '%p %i %y %m %n %U %G %s %T@ %C@ %l\\n' | LC_ALL=C sort | cat -v"
    before = client.run(tree)
    cluster.crash()
    cluster.start()
    client.prints(tree, before)


def links(client: Client) -> None:
    client.run("echo text >f && ln f g && ln -s f soft && ln -s /no/where dangling && mkdir -p d/a d/b && cold")
    client.prints("stat -c %h f g d | xargs", "2 2 4")
    client.prints("stat -c %i g", client.run("stat -c %i f"))
    client.prints("readlink dangling && cat soft", "/no/where\ntext")
    client.prints("rm f && cold && stat -c %h g && cat g", "1\ntext")
    client.prints("exec 3<g && rm g && cold && cat <&3 && exec 3<&-", "text")


def special_files(client: Client) -> None:
    # The device numbers are from the range kept for local use, and the nodes are never opened.
    client.run("mkfifo pipe && mknod char c 60 3 && mknod block b 61 200")
    client.python("import _socket; _socket.socket(_socket.AF_UNIX).bind('socket')")
    kinds_and_devices = "cold && stat -c '%A %Hr:%Lr' pipe char block socket | cut -c 1,11- | xargs"
    client.prints(kinds_and_devices, "p 0:0 c 60:3 b 61:200 s 0:0")


def permissions(client: Client) -> None:
    client.run("user 1000 'echo text >f && chgrp 500 f && chmod 640 f && mkdir -m 700 private && touch private/f'")
    client.prints("cold && stat -c '%u %g %a' f && user 1001 'cat f'", "1000 500 640\ntext")
    client.fails("user 1001 'echo more >>f'", "Permission denied")
    client.fails("user 1001 'cat private/f'", "Permission denied")
    client.fails("user 1001 'chmod 666 f'", "not permitted")
    client.fails("user 1000 'chown 1001 f'", "not permitted")
    client.fails("user 1000 'chgrp 501 f'", "not permitted")
    # As git does: the creator may write to a file whose mode forbids it.
    client.prints("user 1000 'umask 222; echo text >readonly' && cold && cat readonly", "text")
    client.prints("chmod 4755 f && chown 123456:654321 f && cold && stat -c '%u %g %a' f", "123456 654321 755")


def sticky_and_setgid(client: Client) -> None:
    client.run("mkdir -m 1777 sticky && user 1000 'touch sticky/f'")
    client.fails("user 1001 'rm -f sticky/f'", "not permitted|Permission denied")
    client.fails("user 1001 'mv sticky/f sticky/g'", "not permitted|Permission denied")
    client.run("user 1000 'rm sticky/f'")
    client.run("mkdir team && chgrp 600 team && chmod 2777 team && user 1000 'touch team/f && mkdir team/d'")
    client.prints("cold && stat -c '%g %a' team/f team/d", "600 644\n600 2755")


def exclusive_create(client: Client) -> None:
    create = "echo text | dd of=f conv=excl status=none"
    client.run(f"(umask 027; {create})")
    client.fails(create, "File exists")
    client.prints("cold && stat -c %a f", 640)
    # The create's verifier must not show in the times.
    client.prints("find f -mmin -60 -amin -60 ! -newermt tomorrow ! -newerat tomorrow", "f")


def renames(client: Client) -> None:
    client.run("mkdir -p a/d/inner b/empty b/full/x && echo new >a/f && echo old >b/f && mv a/f b/f && cold")
    client.prints("cat b/f && ls a", "new\nd")
    client.fails("mv -T a/d b/full", "not empty|File exists")
    client.fails("rmdir b/full", "not empty")
    client.run("mv -T a/d b/empty && cold")
    client.prints("stat -c %h a b | xargs && ls b/empty", "2 4\ninner")


def times(client: Client) -> None:
    client.run("touch -d @1500000000.123456789 /run/a && cp -p /run/a f && touch -d @-86400 old && cold")
    client.prints("stat -c %.9Y f && stat -c %Y old", "1500000000.123456789\n-86400")
    client.prints("touch -d @1000 . && touch g && cold && find . -maxdepth 0 -mmin -60", ".")


def byte_names(client: Client) -> None:
    client.python(r"""
names = {b"caf\xe9", "caf\u00e9".encode(), "cafe\u0301".encode(), b"CAFE", b"cafe", b"a b\n\\\x01", b"n" * 255}
for name in names:
    os.close(os.open(name, os.O_CREAT | os.O_EXCL))
assert set(os.listdir(b".")) == names, os.listdir(b".")""")
    client.fails(f"touch {'n' * 256}", "too long")


def case_listing_and_df(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=2)
    for node in cluster.data_servers:
        lab.mount_disk(node.directory, 512)
    cluster.start()
    client = Client(lab).mount()

    # Long names, so that the listing takes many calls.
    client.run("mkdir d && cd d && seq -f %0200g 600 | xargs touch && cold")
    client.python("""
seen = []
for entry in os.scandir():
    seen.append(entry.name)
    if not entry.name.startswith("new"):
        os.unlink(entry)
        if len(seen) % 20 == 0:
            open(f"new{len(seen)}", "w").close()
assert len(seen) == len(set(seen)), "an entry came twice"
assert sum(not name.startswith("new") for name in seen) == 600, "an entry was skipped"
""")
    client.run("rm new* && cd .. && rmdir d")

    total = sum(shutil.disk_usage(node.directory).total for node in cluster.data_servers)
    size, available = map(int, client.run("df -B1 --output=size,avail . | tail -n 1").split())
    # The client rounds up to its block size.
    assert 0.8 * total <= size < total + MIB and 0 < available <= size, f"df shows {available} of {size}, not of {total}"
    client.run("put a f && put b g")
    client.run(f"until [ $(df -B1 --output=avail . | tail -n 1) -le {available - 30 * MIB} ]; do sleep 0.5; done")
    client.prints("cold && du -m f | cut -f 1", 16)


def case_access_times(lab: Lab) -> None:
    Cluster(lab, data_servers=1).start()
    client = Client(lab).mount()
    client.run("for f in read direct copied idle preserved; do put a $f count=1; done; : >empty; ln -s idle link")
    client.run("touch -h -d '100 days ago' * && cold")
    unchanged = "cold && stat -c '%n %y %z' read direct copied empty"
    before = client.run(unchanged)
    client.run("cat read empty >/dev/null && direct direct >/dev/null && cp copied copy && readlink link")
    client.run("tar cf /run/out.tar --atime-preserve preserved")
    # The third open for writing is under a delegation, with which Linux 6.12 keeps the times itself.
    client.run("for n in 1 2 3; do echo $n >>delegated; done; touch -d '100 days ago' delegated")
    client.run("direct delegated >/dev/null")
    unused = "cold && find . -mindepth 1 -atime +90 | sort | xargs"
    until(lambda: client.run(unused) == "./idle ./preserved", "the reads show in the access times")
    client.prints(unchanged, before)
