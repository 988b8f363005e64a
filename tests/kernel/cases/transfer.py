"""Importing in place, and exporting."""

import json
import subprocess
from urllib.parse import quote

from harness.checks import expect, until
from harness.client import Client, python_command
from harness.cluster import Cluster, Json, http_get
from harness.lab import MIB, Lab
from harness.s3 import S3

NAS_HOST, NAS_PORT = "192.0.2.9", 11111
GUEST_HOST = "192.0.2.101"
DENIED = "Permission denied"
IO_ERROR = "Input/output error"


def counts(report: Json) -> dict[str, int]:
    names = ("added", "updated", "removed", "kept", "conflicts", "failed")
    return {name: report[name] for name in names if report[name]}


def failing(cluster: Cluster, *words: str) -> Json:
    try:
        report = cluster.ask(*words)
    except subprocess.CalledProcessError as error:
        return dict(json.loads(error.output))
    raise AssertionError(f"{words} should fail, but gave {report}")


def start_in_guest(cluster: Cluster, client: Client, lab: Lab) -> None:
    """Starts the first data server in the client's machine."""
    node = cluster.data_servers[0]
    node.config["admin"] = f"{GUEST_HOST}:9049"
    node.config["ds"] |= {"listen": f"{GUEST_HOST}:2050", "drives": ["/run/drive"], "engine": "threads"}
    node.file.write_text(json.dumps(node.config))
    client.run("mkdir /run/drive")
    client.run(f"{lab.program} serve --config {node.file} >{node.log} 2>&1 &")
    until(lambda: http_get(node.config["admin"], "/ready"), "the data server in the guest is ready")


def case_import_in_place(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=2)
    cluster.mds.config["mds"]["policies"].append({"path": "/old/hot", "tier": "default"})
    cluster.start()
    lab.shell(
        """mkdir -p nas/d nas/hot nas/swapped secrets; head -c 5000001 a >small
        for name in d/f changed gone hot/f swapped/f; do cp small nas/$name; done; cp -p small secrets/f
        ln nas/d/f nas/twin; ln -s d/f nas/link; mknod nas/null c 1 3; setfattr -n user.colour -v red nas/d/f
        chown 1000:500 nas/d/f; chmod 640 nas/d/f; touch -d @1000000000.123456789 nas/d/f nas/d"""
    )
    source, small = str(lab.home / "nas"), lab.home / "small"
    expect(counts(cluster.ask("import", source, "/old")), {"added": 11}, "the first run")
    client = Client(lab).mount()
    client.run(f"cp {small} /run/small && cd old")
    client.prints("stat -c '%u %g %a %h %.9Y' d/f", "1000 500 640 2 1000000000.123456789")
    client.prints("stat -c %.9Y d; stat -c %t,%T null", "1000000000.123456789\n1,3")
    client.prints("getfattr --only-values -n user.colour twin", "red")
    client.run("same link /run/small")

    # The first write copies one segment, and the source stays as it was.
    client.run("cp /run/small /run/model && for file in d/f /run/model; do put b $file count=1 seek=3; done")
    client.run("same twin /run/model")
    lab.shell("cmp small nas/d/f")

    # Policy moves a file in, after which it needs no source.
    cluster.settle()
    assert all(None not in holders for holders in cluster.holders("/old/hot/f")), "it has been moved in"
    lab.shell(
        """touch -r nas/changed when; dd if=b of=nas/changed count=1 conv=notrunc status=none; touch -r when nas/changed
        rm nas/gone nas/hot/f; mv nas/swapped/f secrets; rmdir nas/swapped; ln -s ../secrets nas/swapped
        echo more >>nas/d/f; echo new >nas/new"""
    )
    for name in ("changed", "gone", "swapped/f"):
        client.fails(f"cat {name} >/run/got", IO_ERROR)
        client.prints("stat -c %s /run/got", 0)
    client.run("same hot/f /run/small")

    wanted = {"added": 2, "updated": 1, "removed": 3, "kept": 1, "conflicts": 2}
    expect(counts(cluster.ask("import", source, "/old")), wanted, "the second run")
    client.run(f"cold && cmp changed {source}/changed && cmp new {source}/new && [ ! -e gone ] && [ -L swapped ]")
    client.run("cmp hot/f /run/small && cmp -i 2M -n 2M d/f /run/model")


def case_a_node_without_the_nas_reads_through_another(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=2).start()
    source, (first, second) = lab.home / "nas", cluster.data_servers
    lab.shell("mkdir real nas; for name in read written open gone; do cp a real/$name; done; mount --bind real nas")
    cluster.ask("import", str(source), "/old")
    cluster.ask("snapshot", "create", "/old", "v1")
    first.wrapper = ["unshare", "--mount", "sh", "-ec", f'umount {source}; exec "$@"', "sh"]
    cluster.restart(first)
    client = Client(lab).mount()
    client.run("cd old && cmp read /run/a && mkdir ../moved && mv read ../moved && exec 3<open && rm gone")
    client.run("for n in 0 2 4 6; do put b written count=1 seek=$n skip=$n; done")
    status = cluster.ask("status")
    expect((status["health"], status["segments"]["lost"]), ("ok", 0), "health and lost segments")
    assert any('"ds1" cannot read the source' in warning for warning in status["warnings"]), status["warnings"]

    # With the NAS on no node, a reader waits for the first that gets it.
    lab.shell("umount nas")
    with client.background("cmp .snapshot/v1/gone /run/a"):
        until(lambda: "data servers cannot use" in str(cluster.ask("status")["warnings"]), "no node has the NAS")
        lab.shell(f"nsenter --target {first.process.pid} --mount mount --bind {lab.home}/real {source}")

    cluster.ask("source", "retire", "/old")
    assert {second.name} in cluster.holders("/moved/read"), "a node without the NAS takes its share"
    lab.shell("rm real/*")
    client.run("cold && cmp ../moved/read /run/a && cmp - /run/a <&3 && cmp .snapshot/v1/written /run/a")
    client.run("cmp -n 1M written /run/b && cmp -i 7M written /run/a")


def case_import_from_an_nfs_server(lab: Lab) -> None:
    """The one data server runs in the guest, which has mounted the old NAS.

    nfsserve's plain READDIR ignores its cookie, so each directory has to fit the first READDIRPLUS.
    """
    nas = lab.program.parents[1] / "debug/examples/nas"
    assert nas.exists(), f"there is no {nas}; run `cargo build --example nas`"
    lab.shell(
        """mkdir -p nas/d nas/many; head -c 3000001 a >small; for name in d/f changed gone; do cp small nas/$name; done
        ln nas/d/f nas/twin; ln -s d/f nas/link; chown 1000:500 nas/d/f; chmod 640 nas/d/f
        cd nas/many; seq 30 | xargs touch"""
    )
    subprocess.Popen([nas, f"{NAS_HOST}:{NAS_PORT}", lab.home / "nas"])
    cluster = Cluster(lab, data_servers=1)
    cluster.start(cluster.mds)
    client = Client(lab)
    mount = f"mount -t nfs -o ro,vers=3,tcp,nolock,noacl,port={NAS_PORT},mountport={NAS_PORT} {NAS_HOST}:/ /run/nas"
    client.run(f"mkdir /run/nas && cp {lab.home}/small /run && {mount}")
    start_in_guest(cluster, client, lab)

    expect(counts(cluster.ask("import", "/run/nas", "/old")), {"added": 37}, "the first run")
    client.mount().run("cd old && cmp link /run/small")
    client.prints("stat -c '%u %g %a %h' twin; ls many | wc -l", "1000 500 640 2\n30")
    client.run("cp /run/small /run/model && for file in d/f /run/model; do put b $file count=1; done")
    client.run("cold && cmp d/f /run/model")

    # The guest's caches of the NAS still show the old files.
    client.run("cat /run/nas/changed /run/nas/gone >/dev/null")
    lab.shell("cmp small nas/d/f; dd if=b of=nas/changed count=1 conv=notrunc status=none; rm nas/gone nas/many/7")
    for name in ("changed", "gone"):
        client.fails(f"cat {name} >/dev/null", IO_ERROR)

    client.run("umount /run/nas")
    expect(cluster.begin("import", "/run/nas", "/old").wait(60), 1, "exit status without the NAS")
    client.run(mount)
    expect(counts(cluster.ask("import", "/run/nas", "/old")), {"updated": 1, "removed": 2}, "the second run")
    client.run(f"cold && cmp changed {lab.home}/nas/changed && cmp d/f /run/model")


def case_acls_in_and_out(lab: Lab) -> None:
    """The one data server runs in the guest, so that a directory of the mount can stand for an NFSv4 server's."""
    cluster = Cluster(lab, data_servers=1)
    cluster.start(cluster.mds)
    client = Client(lab)
    start_in_guest(cluster, client, lab)
    client.run(
        """cd /run; mkdir -p nas/private/p nas/team; for name in private/p/f one all-but-one; do echo text >nas/$name; done
        chown -R 1001:1001 nas/private nas/team; chmod 700 nas/private; chmod 600 nas/one
        setfacl -m u:1003:rw,m::r nas/one && setfacl -m u:1003:- nas/all-but-one &&
        setfacl -d -m u::rwx,u:1003:rwx,g::-,o::- nas/team"""
    )
    cluster.ask("import", "/run/nas", "/old")
    cluster.ask("import", "/run/nas/private/p", "/p")
    client.mount().run("user 1001 'cat p/f'")
    client.fails("user 1002 'cat p/f'", DENIED)

    client.run("mkdir open && nfs4_setfacl -a A:fd:1002:rwx open")
    client.run(f"FANFS_CONFIG={cluster.mds.file} {lab.program} export /old /mnt/open/out")
    expect(cluster.ask("import", "/mnt/open/out", "/again")["warnings"], 0, "warnings about NFSv4 ACLs")
    for top in ("old", "open/out", "again"):
        client.run(f"cold && cd /mnt/{top} && user 1003 'test -r one' && user 1002 'test -r all-but-one'")
        for user, command in [(1002, "cat one"), (1003, "echo >>one"), (1003, "cat all-but-one"), (1002, "ls private")]:
            client.fails(f"user {user} '{command}'", DENIED)
        client.run("user 1001 'umask 0; mkdir team/d; echo text >team/d/new' && user 1003 'echo more >>team/d/new'")
        client.prints("stat -c %a team/d team/d/new | xargs", "770 660")
        client.fails("user 1002 'cat team/d/new'", DENIED)


def case_export_what_a_client_wrote(lab: Lab) -> None:
    cluster = Cluster(lab, copies=2).start()
    client = Client(lab).mount()
    client.run("mkdir set && put a set/f && put b set/far count=1 seek=100000 && echo private >set/shared")
    client.run("chmod 600 set/shared && nfs4_setfacl -a A::1001:rw set/shared && mknod -m 620 set/null c 1 3")
    cluster.settle()
    cluster.crash(cluster.data_servers[0])
    with client.holding("set/open", "b"):
        report = cluster.ask("export", "/set", str(lab.home / "out"))
    expect(sorted(problem["path"] for problem in report["problems"]), ["open"], "files with a warning")
    lab.shell(
        f"""cmp out/f a; cmp out/open b; cmp -i {100000 * MIB}:0 -n 1M out/far b; [ $(stat -c %b out/far) -lt 5000 ]
        [ "$(stat -c %a out/shared out/null | xargs)" = "660 620" ] && [ -c out/null ]
        [ "$(getfacl -cn out/shared | xargs)" = "user::rw- user:1001:rw- group::--- mask::rw- other::---" ]"""
    )

    # One process, since a whole export fits between two.
    rewrite = """
import mmap
file, block = os.open("set/f", os.O_WRONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
while not os.path.exists("/run/stop"):
    os.pwrite(file, block, 0)"""
    with client.background(python_command(rewrite)):
        client.run("until ! direct set/f count=1 | cmp -s -n 1M - /run/a; do :; done")
        problems = failing(cluster, "export", "/set/f", str(lab.home / "busy"))["problems"]
    assert "kept changing" in problems[0]["reason"], problems
    expect(list((lab.home / "busy").iterdir()), [], "what is left of a file that kept changing")


def case_buckets_in_and_out(lab: Lab) -> None:
    s3 = S3(lab)
    sample = (lab.home / "a").read_bytes()
    until(lambda: s3.attempt("PUT", "/set/large", sample).returncode == 0, "SeaweedFS has a volume")
    objects = {"large": sample + b"!", "d/ü %20+&": b"odd", "d/e/empty": b"", "changed": b"old", "gone": b"soon"}
    for key, body in {**objects, "d/tab\tbed": b"no path", "d/z": b"behind it"}.items():
        s3.put(quote(f"set/{key}"), body)
    cluster = Cluster(lab, data_servers=2).start()
    report = failing(cluster, "import", "s3://cold/set/", "/old", "--owner", "1000:500", "--mode", "640")
    expect((counts(report), report["problems"][0]["path"]), ({"added": 8, "failed": 1}, "d/tab\tbed"), "the first run")

    for key in ("gone", "d/tab\tbed"):
        s3.request("DELETE", quote(f"/set/{key}"))
    s3.put("set/changed", b"new")
    expect(counts(cluster.ask("import", "s3://cold/set", "/old")), {"updated": 1, "removed": 1}, "the second run")
    client = Client(lab).mount()
    client.prints("cd old && stat -c '%u %g %a' d d/z | xargs; cat changed d/z", "1000 500 750 1000 500 640\nnewbehind it")
    client.run("cmp -n 16M large /run/a && ln -s large link")

    expect(cluster.begin("export", "/old", "s3://cold/set/again").wait(60), 1, "exit status of an export to the source")
    expect(counts(cluster.ask("export", "/old", "s3://cold/out")), {"added": 6}, "the export")
    del objects["gone"]
    for key, body in {**objects, "changed": b"new", "link": b"large"}.items():
        assert s3.get(quote(f"out/{key}")) == body, f"the exported {key}"
    client.run("echo edited >changed")
    expect(counts(failing(cluster, "export", "/old", "s3://cold/out")), {"failed": 1}, "a second export")
    expect(counts(cluster.ask("export", "/old", "s3://cold/out", "--overwrite")), {"updated": 1}, "a third")
    expect(s3.get("out/changed"), b"edited\n", "the object that was replaced")


def case_no_transfer_feeds_on_itself(lab: Lab) -> None:
    cluster = Cluster(lab, data_servers=1).start()
    client = Client(lab).mount()
    client.run(f"export FANFS_CONFIG={cluster.mds.file}; mkdir sets; echo text >sets/f; ln -s /mnt/sets /run/alias")
    client.fails(f"{lab.program} export /sets /run/alias/copy", "lies in what is to be exported")
    client.fails(f"{lab.program} import /run/alias /sets/old", "holds the target")
    client.run(f"{lab.program} export /mnt/sets /mnt/copy")
    client.prints("ls -A sets; cat copy/f", "f\ntext")
