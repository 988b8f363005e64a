"""Extended attributes, ACLs and groups, through the usual tools."""

from harness.client import Client
from harness.cluster import CLIENTS, Cluster
from harness.lab import Lab

DENIED = "Permission denied"


def case_xattrs_and_acls(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1).start()
    client = Client(lab).mount()
    check_xattrs(client)
    check_plain_copies(client)
    check_acls(client)
    check_inheritance(client)

    client.unmount()
    cluster.restart(cluster.mds)
    client.mount().prints("getfattr --only-values -n user.colour tagged", "blue")
    client.prints("user 1001 'cat team/sub/f'", "text")


def check_xattrs(client: Client) -> None:
    client.run("touch tagged && setfattr -n user.colour -v blue tagged && setfattr -n user.empty tagged")
    client.prints("cp -a tagged copy && cold && getfattr -d copy | grep user", 'user.colour="blue"\nuser.empty=""')
    client.fails("setfattr -x user.colour copy && cold && getfattr -n user.colour copy", "No such attribute")
    client.fails("user 1000 'setfattr -n user.colour -v red tagged'", DENIED)
    client.python("""
names = {f"user.{index:0250}" for index in range(255)}
open("many", "w").close()
for name in names:
    os.setxattr("many", name, b"")
os.setxattr("many", min(names), bytes(range(256)) * 256)
os.system("echo 3 >/proc/sys/vm/drop_caches")
assert {name for name in os.listxattr("many") if name.startswith("user.")} == names
assert os.getxattr("many", min(names)) == bytes(range(256)) * 256""")
    client.fails("setfattr -n user.more many", "No space left")


def check_plain_copies(client: Client) -> None:
    """cp carries system.nfs4_acl along, which must change nothing where there is only a mode."""
    client.run("mkdir -p plain/directory && chmod 3751 plain/directory && ln -s nowhere plain/link && mkfifo plain/fifo")
    client.run("for mode in 644 444 604 070 4755; do echo text >plain/$mode; chmod $mode plain/$mode; done")
    listing = "cold; ls -l {} | cut -d' ' -f1"
    modes = client.run(listing.format("plain"))
    assert "+" not in modes, modes
    for source, option, target in [("plain", "-a", "a"), ("plain", "-Rp", "p"), ("a", "-a", "/run/out"), ("/run/out", "-a", "in")]:
        client.prints(f"cp {option} {source} {target}", "")
        client.prints(listing.format(target), modes)
    client.prints("nfs4_getfacl a/644 | grep @ | cut -d: -f3,4", "OWNER@:rwatTcCy\nGROUP@:rtcy\nEVERYONE@:rtcy")
    client.prints("user 1000 'echo text >own; chmod 444 own; cp -a own own.a; cp -p own own.p; stat -c %a own.?'", "444\n444")


def check_acls(client: Client) -> None:
    client.run("user 1000 'umask 077; echo text >f; nfs4_setfacl -a A::1001:RW f; nfs4_setfacl -a A:g:500:R f'")
    client.prints("stat -c %a f", 660)
    client.prints("user 1001 'echo text >f' && user 1002 'cat f'", "text")
    client.fails("user 1002 'echo more >>f'", DENIED)
    client.fails("user 1000 'nfs4_setfacl -a D::1002:r f' && user 1002 'cat f'", DENIED)
    client.fails("user 1002 'nfs4_setfacl -a A::1002:r f'", "not permitted")
    client.fails("nfs4_setfacl -a A::someone@example.org:r f", "Invalid argument")
    client.run("touch twin && nfs4_getfacl f | nfs4_setfacl -S - twin && cold")
    client.prints("nfs4_getfacl twin | grep -v '^#'", client.run("nfs4_getfacl f | grep -v '^#'"))
    client.fails("chmod 600 f && user 1001 'cat f'", DENIED)
    client.prints("chmod 640 f && user 1001 'cat f'", "text")
    client.fails("user 1001 'echo more >>f'", DENIED)
    client.prints("nfs4_setfacl -s A::OWNER@:RWX,A::EVERYONE@:R f && stat -c %a f", 744)


def check_inheritance(client: Client) -> None:
    client.run("user 1000 'mkdir -m 700 team; nfs4_setfacl -a A:fd:1001:rwaDx team'")
    client.run("user 1000 'umask 077; mkdir team/sub; echo text >team/sub/f; set -C; echo text >team/exclusive'")
    client.prints("stat -c %a team/sub team/sub/f team/exclusive", "770\n660\n660")
    client.run("user 1001 'echo text >team/sub/f; touch team/sub/g; rm team/exclusive'")
    client.fails("user 1002 'ls team'", DENIED)
    private = client.run("user 1000 'mktemp -p team'")
    client.fails(f"user 1001 'cat {private}'", DENIED)
    client.run("nfs4_setfacl -a D::1001:D team/sub")
    client.fails("user 1001 'rm -f team/sub/f'", DENIED)


def case_groups_from_the_server(lab: Lab) -> None:
    # Only the metadata server sees this user database, in a mount namespace of its own.
    (lab.home / "passwd").write_text("root:x:0:0::/:\nmany:x:41000:41000::/:\n")
    (lab.home / "group").write_text("root:x:0:many\n" + "".join(f"g{gid}:x:{gid}:many\n" for gid in range(600, 640)))
    cluster = Cluster(lab, data_servers=1)
    private_database = f'for f in passwd group; do mount --bind {lab.home}/$f /etc/$f; done; exec "$@"'
    cluster.mds.wrapper = ["unshare", "--mount", "sh", "-ec", private_database, "sh"]
    cluster.start()
    client = Client(lab).mount()
    client.run("mkdir top && cd top && for gid in 0 500 639; do echo text >$gid; chown 1:$gid $gid; chmod 640 $gid; done")
    client.fails("user 41000 'cat 639'", DENIED)
    client.unmount()

    cluster.mds.config["mds"]["exports"] = [{"path": "/top", "clients": [CLIENTS], "manage_gids": True}]
    cluster.restart(cluster.mds)
    client.mount(path="/top").prints("user 41000 'cat 639'", "text")
    client.fails("user 41000 'cat 500'", DENIED)
    client.fails("user 41000 'cat 0'", DENIED)
    client.prints("user 41001 'cat 500'", "text")
    client.fails("setfattr -n user.colour 500", "Read-only|denied")
