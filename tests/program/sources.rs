//! What depends on an imported directory: listing it, moving it in, and reading it after changes there.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{XattrFlags, setxattr};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::until;
use crate::transfer::{Cluster, acl, noise};

impl Cluster {
    fn left(&self) -> [u64; 2] {
        let listed = &self.report("source list")[0];
        ["files_left", "bytes_left"].map(|field| listed[field].as_u64().unwrap())
    }

    /// The file's bytes, as `export` reads them.
    fn read(&self, path: &str) -> Vec<u8> {
        let out = tempfile::tempdir().unwrap();
        self.report(&format!("export {path} {}", out.path().display()));
        fs::read(out.path().join(Path::new(path).file_name().unwrap())).unwrap()
    }

    fn cannot_read(&self, path: &str) {
        let out = tempfile::tempdir().unwrap();
        self.command(&format!("export {path} {}", out.path().display())).fails_with(&["not everything"]);
    }
}

/// Rewrites a file with text of the same length, and puts its mtime back.
fn rewrite_by_stealth(path: &Path, text: &str) {
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(path, text).unwrap();
    File::open(path).unwrap().set_modified(modified).unwrap();
}

#[test]
fn a_retired_source_is_never_needed_again() {
    let cluster = Cluster::start();
    let (nas, large) = (cluster.home.path("nas"), noise(5 << 20));
    fs::write(nas.join("large"), &large).unwrap();
    fs::hard_link(nas.join("large"), nas.join("twin")).unwrap();
    fs::write(nas.join("small"), "small").unwrap();
    fs::write(nas.join("empty"), "").unwrap();
    symlink("small", nas.join("link")).unwrap();
    cluster.report("import @nas /old");
    assert_eq!(cluster.report("snapshot create /old v1")["sources"], json!([nas]));
    assert!(cluster.command("snapshot clone /old v1 /clone").succeeds().contains("depends on the source"));
    let listed = json!([{"path": "/old", "source": nas, "files_left": 2, "bytes_left": (5 << 20) + 5}]);
    assert_eq!(cluster.report("source list"), listed);
    assert!(cluster.command("status").succeeds().contains(&format!("5.0 MiB still in {}", nas.display())));
    assert!(cluster.command("wait").succeeds().contains("fanfs source retire"));

    cluster.command("source retire /odl").fails_with(&["nothing was imported into"]);
    cluster.command("source retire /old").succeeds();
    assert_eq!((cluster.left(), &cluster.report("status")["sources"]), ([0, 0], &json!([])));

    for it in ["large", "twin", "small", "empty", "link"].iter() {
        fs::remove_file(nas.join(it)).unwrap();
    }
    fs::write(nas.join("late"), "late").unwrap();
    let report = cluster.report("import @nas /old");
    assert_eq!([&report["added"], &report["removed"], &report["kept"]], [1, 0, 5]);
    fs::remove_dir_all(&nas).unwrap();
    assert!(
        ["/old/twin", "/old/.snapshot/v1/large", "/clone/large"].iter().all(|it| cluster.read(it) == large)
    );
    assert_eq!(cluster.read("/old/late"), b"late");
    cluster.command("fsck").succeeds();
}

#[test]
fn a_source_cannot_go_while_what_was_moved_in_is_out_of_reach() {
    let cluster = Cluster::start();
    fs::write(cluster.home.path("nas/f"), noise(8 << 20)).unwrap();
    cluster.report("import @nas /old");
    cluster.command("source retire /old").succeeds();
    cluster.servers[1].signal(Signal::KILL);
    let said = cluster.command("source retire /old").fails_with(&["still at risk"]);
    assert!(said.contains("is away with the only copy"), "{said}");
}

#[test]
fn retiring_covers_the_imports_within_the_source_and_those_around_it() {
    let cluster = Cluster::start();
    let nas = cluster.home.path("nas");
    fs::create_dir_all(nas.join("part")).unwrap();
    fs::write(nas.join("part/f"), "part").unwrap();
    fs::write(nas.join("partner"), "outside").unwrap();
    cluster.report("import @nas /all");
    cluster.report("import @nas/part /part");
    cluster.command("source retire /part").succeeds();
    assert_eq!(cluster.left(), [1, 7]);
    cluster.report("import @nas/part /second");
    cluster.command("source retire @nas").succeeds();
    assert_eq!(cluster.report("status")["sources"], json!([]));
}

#[test]
fn retiring_names_what_cannot_be_moved_in_and_goes_on_once_it_can() {
    let cluster = Cluster::start();
    let (nas, aside) = (cluster.home.path("nas"), cluster.home.path("aside"));
    fs::create_dir(nas.join("d")).unwrap();
    for name in ["d/f", "g"].iter() {
        fs::write(nas.join(name), name).unwrap();
    }
    cluster.report("import @nas /old");
    fs::rename(nas.join("d"), &aside).unwrap();
    let said = cluster.command("source retire /old").fails_with(&["still at risk"]);
    assert!(said.contains("nas/d/f\" (here \"/old/d/f\"): it is missing"), "{said}");
    assert_eq!(cluster.left(), [1, 3]);

    // No command is needed for what was taken for lost to come back.
    assert_eq!(cluster.report("status")["segments"]["lost"], 1);
    fs::rename(&aside, nas.join("d")).unwrap();
    until("the file has been moved in", || cluster.left() == [0, 0]);
    cluster.command("source retire /old").succeeds();
}

#[test]
fn a_source_that_is_not_mounted_is_waited_for_and_nothing_is_lost() {
    let cluster = Cluster::start();
    let (nas, aside) = (cluster.home.path("nas"), cluster.home.path("aside"));
    fs::write(nas.join("f"), "text").unwrap();
    cluster.report("import @nas /old");
    fs::rename(&nas, &aside).unwrap();
    fs::create_dir(&nas).unwrap();
    let reader = cluster.command("export /old @out");
    let warnings = || cluster.report("status")["warnings"].to_string();
    until("both nodes have been tried", || warnings().matches("cannot read the source").count() == 2);
    let said = cluster.command("source retire /old").fails_with(&["still at risk"]);
    assert!(said.contains("does not answer"), "{said}");
    assert_eq!(cluster.report("status")["segments"]["lost"], 0);

    fs::rename(&aside, &nas).unwrap();
    reader.succeeds();
    assert_eq!(fs::read(cluster.home.path("out/f")).unwrap(), b"text");
    until("the warnings have gone", || !warnings().contains("source"));
}

#[test]
fn status_warns_of_a_rule_for_as_long_as_its_path_does_not_exist() {
    let cluster = Cluster::start();
    let warnings = || cluster.report("status")["warnings"].to_string();
    assert!(warnings().contains(r#"Rule 2 matches nothing: its path \"/moved\" does not exist."#));
    cluster.report("import @nas /moved");
    assert!(!warnings().contains("matches nothing"));
}

#[test]
fn a_snapshot_outlives_every_change_that_leaves_the_bytes_alone() {
    let cluster = Cluster::start();
    let nas = cluster.home.path("nas");
    fs::create_dir(nas.join("d")).unwrap();
    fs::write(nas.join("d/f"), "text").unwrap();
    cluster.report("import @nas /old");
    cluster.report("snapshot create /old v1");
    cluster.report("snapshot clone /old v1 /clone");
    let rename = |from, to| fs::rename(nas.join(from), nas.join(to)).unwrap();
    let changes: [&dyn Fn(); 7] = [
        &|| fs::set_permissions(nas.join("d/f"), Permissions::from_mode(0o600)).unwrap(),
        &|| {
            setxattr(nas.join("d/f"), "system.posix_acl_access", &acl([6, 4, 0, 0]), XattrFlags::empty())
                .unwrap()
        },
        &|| rename("d", "e"),
        &|| rename("e/f", "e/g"),
        &|| fs::hard_link(nas.join("e/g"), nas.join("h")).unwrap(),
        &|| rename("e/g", "e/i"),
        &|| fs::remove_file(nas.join("e/i")).unwrap(),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        change();
        cluster.report("import @nas /old");
        assert_eq!(["/old/.snapshot/v1/d/f", "/clone/d/f"].map(|path| cluster.read(path)), [b"text"; 2]);
        if number < 2 {
            assert_eq!(cluster.left(), [1, 4], "with other permissions, the file still shares its bytes");
        }
    }
}

#[test]
fn a_snapshot_never_serves_a_rewrite_unless_the_admin_vouches_for_it() {
    let cluster = Cluster::start();
    let file = cluster.home.path("nas/f");
    fs::write(&file, "first").unwrap();
    cluster.report("import @nas /old");
    cluster.report("snapshot create /old v1");
    rewrite_by_stealth(&file, "other");
    assert!(cluster.command("import @nas /old").succeeds().contains("--trust-mtime"));
    assert_eq!(cluster.read("/old/f"), b"other");
    cluster.cannot_read("/old/.snapshot/v1/f");

    fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
    cluster.report("import @nas /old");
    cluster.cannot_read("/old/.snapshot/v1/f");

    rewrite_by_stealth(&file, "first");
    cluster.report("import @nas /old --trust-mtime");
    assert_eq!(cluster.read("/old/.snapshot/v1/f"), b"first");
    assert_eq!(cluster.report("status")["segments"]["lost"], 0);
}

#[test]
fn a_file_that_takes_the_place_of_another_gets_neither_its_bytes_nor_its_snapshots() {
    let cluster = Cluster::start();
    let write = |name: &str, text, mode| {
        let path = cluster.home.path("nas").join(name);
        // The new file is likely to get the inode number of the old one.
        let _ = fs::remove_file(&path);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    };
    fs::create_dir(cluster.home.path("nas/in")).unwrap();
    fs::create_dir(cluster.home.path("nas/left")).unwrap();
    for name in ["in/f", "left/f"].iter() {
        write(name, "secret", 0o600);
    }
    cluster.report("import @nas/in /in");
    cluster.report("import @nas/left /left");
    cluster.report("snapshot create /left v1");
    cluster.command("source retire /in").succeeds();

    for name in ["in/f", "left/f"].iter() {
        write(name, "forged", 0o644);
    }
    assert_eq!(cluster.report("import @nas/in /in")["conflicts"], 1);
    cluster.report("export /in @out");
    assert_eq!(cluster.home.path("out/f").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    cluster.report("import @nas/left /left");
    assert_eq!([cluster.read("/in/f"), cluster.read("/left/f")], [b"secret", b"forged"]);
    cluster.cannot_read("/left/.snapshot/v1/f");
}

#[test]
fn what_is_lost_of_the_top_directory_acl_is_named() {
    let cluster = Cluster::start();
    let (nas, short) = (cluster.home.path("nas"), acl([7, 5, 5, 0]));
    let users = (2000..2300u32).flat_map(|uid| [[2, 0, 5, 0], uid.to_le_bytes()].concat());
    let long = [&short[..20], &Vec::from_iter(users), &short[20..]].concat();
    setxattr(&nas, "system.posix_acl_access", &long, XattrFlags::empty()).unwrap();
    fs::write(nas.join("f"), "text").unwrap();
    let said = cluster.command("import @nas /old").succeeds();
    assert!(said.contains("warning: .: its ACL takes over 256 entries"), "{said}");
}
