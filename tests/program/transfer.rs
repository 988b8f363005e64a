//! Importing a real directory, and exporting it again.

mod buckets;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, XattrFlags, lgetxattr, mknodat, setxattr};
use serde_json::{Value, json};

use crate::harness::{Home, Node, Process};

pub struct Cluster {
    pub servers: [Process; 3],
    mds: Node,
    pub home: Home,
}

impl Cluster {
    /// Starts a cluster with an empty directory `nas`.
    pub fn start() -> Self {
        let home = Home::new();
        let mut mds = home.metadata_server("mds");
        mds.config["mds"]["policies"] = json!([{"path": "/", "copies": 1, "stripe": "2MiB"}, {"path": "/moved", "copies": 2, "tier": "default"}]);
        let servers =
            [mds.start(), home.data_server("ds1", &mds).start(), home.data_server("ds2", &mds).start()];
        fs::create_dir(home.path("nas")).unwrap();
        Self { servers, mds, home }
    }

    /// Runs a command line, in which `@` stands for the scratch directory.
    pub fn command(&self, line: &str) -> Process {
        let line = line.replace('@', self.home.path("").to_str().unwrap());
        self.mds.command(&Vec::from_iter(line.split(' ')))
    }

    pub fn report(&self, line: &str) -> Value {
        serde_json::from_str(&self.command(&format!("{line} --json")).succeeds()).unwrap()
    }
}

/// All that a copy should keep of a tree.
fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut found, mut ahead) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(path) = ahead.pop() {
        let status = path.symlink_metadata().unwrap();
        let xattr = ["user.colour", ACCESS, DEFAULT].map(|name| xattr(&path, name));
        let contents = status.is_file().then(|| blake3::hash(&fs::read(&path).unwrap()));
        if status.is_dir() {
            ahead.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        let attributes =
            (status.mode(), status.uid(), status.gid(), status.nlink(), status.modified().unwrap());
        let text = format!("{attributes:?} {xattr:?} {contents:?} {:?}", path.read_link().ok());
        found.insert(path.strip_prefix(top).unwrap().to_owned(), text);
    }
    found
}

const ACCESS: &str = "system.posix_acl_access";
const DEFAULT: &str = "system.posix_acl_default";

/// A POSIX ACL with these digits for the owner, user 1003, the group and others.
pub fn acl([owner, user, group, others]: [u16; 4]) -> Vec<u8> {
    let entries = [(0x01u16, owner), (0x02, user), (0x04, group), (0x10, user | group), (0x20, others)];
    let entries = entries.map(|(tag, bits)| {
        let id = if tag == 0x02 { 1003 } else { u32::MAX };
        [&tag.to_le_bytes()[..], &bits.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    [&2u32.to_le_bytes()[..], &entries.concat()].concat()
}

fn xattr(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    lgetxattr(path, name, &mut value[..]).map(|length| value[..length].to_vec()).ok()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

pub fn noise(length: usize) -> Vec<u8> {
    let mut data = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut data);
    data
}

#[test]
fn a_tree_comes_out_as_it_went_in_and_again_after_changes() {
    let cluster = Cluster::start();
    let (nas, out) = (cluster.home.path("nas"), cluster.home.path("out"));
    fs::create_dir_all(nas.join("a/b/empty")).unwrap();
    fs::write(nas.join("a/large"), noise((9 << 20) + 1)).unwrap();
    fs::write(nas.join(OsStr::from_bytes(b"\xff\n\x1b[2J")), "odd").unwrap();
    fs::write(nas.join("nothing"), "").unwrap();
    File::create(nas.join("sparse")).unwrap().write_all_at(b"end", 5 << 20).unwrap();
    fs::hard_link(nas.join("a/large"), nas.join("a/b/twin")).unwrap();
    symlink("../../..", nas.join("a/up")).unwrap();
    mknodat(CWD, nas.join("pipe"), FileType::Fifo, Mode::from_raw_mode(0o620), 0).unwrap();
    for (name, mode) in [("a/large", 0o4750), ("a", 0o2751), ("", 0o750)] {
        setxattr(nas.join(name), "user.colour", b"\0red", XattrFlags::empty()).unwrap();
        fs::set_permissions(nas.join(name), Permissions::from_mode(mode)).unwrap();
    }
    let before = describe(&nas);

    assert_eq!(cluster.report("import @nas /sets/old")["added"], 10);
    assert_eq!(cluster.report("export /sets/old @out")["added"], 10);
    assert_eq!((describe(&out), describe(&nas)), (before.clone(), before));
    assert!(out.join("sparse").metadata().unwrap().blocks() < 100);
    assert_eq!(cluster.report("export /sets/old @out")["unchanged"], 10);

    fs::write(nas.join("a/large"), "short").unwrap();
    fs::remove_file(nas.join("sparse")).unwrap();
    fs::create_dir(nas.join("sparse")).unwrap();
    fs::remove_dir(nas.join("a/b/empty")).unwrap();
    let report = cluster.report("import @nas /sets/old");
    assert_eq!([&report["added"], &report["updated"], &report["removed"]], [1, 2, 2]);
    cluster.report("export /sets/old @again");
    assert_eq!(describe(&cluster.home.path("again")), describe(&nas));
    cluster.command("fsck").succeeds();
}

#[test]
fn an_import_is_counted_and_can_be_exported_from_a_snapshot() {
    let cluster = Cluster::start();
    let (nas, file) = (cluster.home.path("nas"), cluster.home.path("nas/f"));
    fs::write(&file, noise(3 << 20)).unwrap();
    cluster.report("import @nas /old");
    let (before, usage) = (describe(&nas), cluster.report("du /old"));
    assert_eq!([&usage["bytes"], &usage["files"]], [3 << 20, 1]);
    cluster.command("snapshot create /old v1").succeeds();
    cluster.command("import @nas /old/.snapshot/v1").fails_with(&["read-only"]);

    cluster.command("quota set /old --files 2").succeeds();
    for name in ["g", "h"].iter() {
        fs::write(nas.join(name), "new").unwrap();
    }
    cluster.command("import @nas /old").fails_with(&["not everything"]);
    assert_eq!(cluster.report("du /old")["files"], 2);
    cluster.report("export /old/.snapshot/v1 @out");
    assert_eq!(describe(&cluster.home.path("out")), before);
    cluster.command("fsck").succeeds();
}

#[test]
fn a_directory_of_several_pages_is_followed() {
    let cluster = Cluster::start();
    let file = |number| cluster.home.path(&format!("nas/{number}"));
    for number in 0..2500 {
        drop(File::create(file(number)).unwrap());
    }
    assert_eq!(cluster.report("import @nas /old")["added"], 2500);
    for number in (0..2500).step_by(100) {
        fs::remove_file(file(number)).unwrap();
    }
    let report = cluster.report("import @nas /old");
    assert_eq!([&report["unchanged"], &report["removed"]], [2475, 25]);
}

#[test]
fn acls_come_out_as_they_went_in_and_the_target_adds_none() {
    let cluster = Cluster::start();
    let path = |name| cluster.home.path(name);
    for name in ["nas/shared", "nas/plain", "target"].iter() {
        fs::create_dir(path(name)).unwrap();
    }
    ["nas/all-but-one", "nas/one", "nas/plain/f"]
        .iter()
        .for_each(|name| fs::write(path(name), "text").unwrap());
    for name in ["nas/pipe", "nas/plain/pipe"] {
        mknodat(CWD, path(name), FileType::Fifo, Mode::from_raw_mode(0o640), 0).unwrap();
    }
    for (name, kind, digits) in [
        ("nas/all-but-one", ACCESS, [6, 0, 4, 4]),
        ("nas/one", ACCESS, [6, 6, 0, 0]),
        ("nas/pipe", ACCESS, [6, 2, 4, 0]),
        ("nas/shared", ACCESS, [7, 5, 0, 0]),
        ("nas/shared", DEFAULT, [7, 7, 5, 0]),
        ("target", DEFAULT, [7, 7, 7, 7]),
    ] {
        setxattr(path(name), kind, &acl(digits), XattrFlags::empty()).unwrap();
    }
    assert_eq!(cluster.report("import @nas /old")["warnings"], 0);
    assert_eq!(cluster.report("export /old @target/out")["warnings"], 0);
    assert_eq!(describe(&path("target/out")), describe(&path("nas")));

    setxattr(path("nas/shared"), DEFAULT, &acl([7, 5, 5, 0]), XattrFlags::empty()).unwrap();
    assert_eq!(cluster.report("import @nas /old")["updated"], 1);
    cluster.report("export /old @again");
    assert_eq!(describe(&path("again")), describe(&path("nas")));

    fs::set_permissions(path("nas/plain/f"), Permissions::from_mode(0o600)).unwrap();
    setxattr(path("nas/one"), ACCESS, &acl([6, 4, 0, 0]), XattrFlags::empty()).unwrap();
    cluster.report("import @nas /old");
    assert_eq!(cluster.report("export /old @again")["warnings"], 2);
    assert_eq!(cluster.report("export /old @again --overwrite")["warnings"], 0);
    assert_eq!(describe(&path("again")), describe(&path("nas")));
}

#[test]
fn a_private_parent_stays_in_force_on_the_way_in_and_out() {
    let cluster = Cluster::start();
    let path = |name| cluster.home.path(name);
    for name in ["nas/private/p", "used/own"].iter() {
        fs::create_dir_all(path(name)).unwrap();
    }
    fs::write(path("nas/private/p/f"), "secret").unwrap();
    let modes =
        [("nas/private", 0o700), ("nas/private/p", 0o755), ("nas/private/p/f", 0o644), ("used", 0o751)];
    for (name, mode) in modes {
        fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
    }
    assert!(cluster.command("import @nas/private/p /p").succeeds().contains("keeps people out"));
    // The root is in use, and keeps its own mode.
    cluster.report("import @nas/private/p /");
    cluster.report("import @nas /whole");
    for line in ["/ @all", "/whole/private/p @top", "/whole/private/p @used", "/whole/private/p/f @single"] {
        cluster.report(&format!("export {line}"));
    }
    let names = ["all/p", "all/p/f", "all/f", "all/whole/private/p", "top", "used", "used/f", "single/f"];
    assert_eq!(names.map(|name| mode(&path(name))), [0o700, 0o644, 0o600, 0o755, 0o700, 0o751, 0o600, 0o600]);
}

#[test]
fn holes_take_no_space_before_or_after_a_file_is_moved_in() {
    let cluster = Cluster::start();
    let path = |name| cluster.home.path(name);
    let bytes = |name| cluster.report(&format!("du {name}"))["bytes"].as_u64().unwrap();
    let sparse = File::create(path("nas/sparse")).unwrap();
    [1 << 20, 3 << 20, 90 << 20]
        .iter()
        .for_each(|&offset| sparse.write_all_at(&noise(4096), offset).unwrap());
    sparse.set_len(100 << 20).unwrap();
    cluster.report("import @nas /old");
    assert_eq!(bytes("/old"), 3 * 4096);
    cluster.report("import @nas /moved/sparse");

    // As from a NAS that does not tell where its holes are.
    let mut dense = vec![0; 6 << 20];
    for chunk in dense.chunks_mut(1 << 20) {
        chunk[5000] = 1;
    }
    fs::create_dir(path("blind")).unwrap();
    fs::write(path("blind/f"), &dense).unwrap();
    cluster.report("import @blind /moved/blind");
    cluster.command("wait /moved").succeeds();
    assert_eq!([bytes("/moved/sparse"), bytes("/moved/blind")], [3 * 4096, 6 * 4096]);
    let on_drives: u64 = ["ds1", "ds2"].iter().map(|name| object_bytes(&path(name))).sum();
    assert_eq!(on_drives, 2 * 9 * 4096);

    fs::remove_file(path("nas/sparse")).unwrap();
    cluster.report("export /moved @out");
    let (out, mut block) = (File::open(path("out/sparse/sparse")).unwrap(), [0; 4096]);
    out.read_exact_at(&mut block, 90 << 20).unwrap();
    assert!(block[..] == noise(4096) && out.metadata().unwrap().len() == 100 << 20);
    assert!(fs::read(path("out/blind/f")).unwrap() == dense);
    cluster.command("fsck").succeeds();
}

/// The space that the objects below `top` take, which are the files as long as a segment.
fn object_bytes(top: &Path) -> u64 {
    let status = top.metadata().unwrap();
    match top.read_dir() {
        Ok(entries) => entries.map(|entry| object_bytes(&entry.unwrap().path())).sum(),
        Err(_) if status.len() == 2 << 20 => status.blocks() * 512,
        Err(_) => 0,
    }
}

#[test]
fn two_exports_do_not_share_a_target() {
    let cluster = Cluster::start();
    let out = cluster.home.path("out");
    fs::write(cluster.home.path("nas/f"), "text").unwrap();
    cluster.report("import @nas /old");
    fs::create_dir(&out).unwrap();
    // As an export at work holds it.
    let first = File::open(&out).unwrap();
    first.lock().unwrap();
    cluster.command("export /old @out").fails_with(&["another export is writing there"]);
    assert!(crate::harness::is_empty(&out));
    first.unlock().unwrap();
    assert_eq!(cluster.report("export /old @out")["added"], 1);
}

#[test]
fn what_would_lose_data_is_refused() {
    let cluster = Cluster::start();
    let path = |name| cluster.home.path(name);
    cluster.command("import @missing /old").fails_with(&["missing", "No such file"]);
    cluster.command("import @ /old").fails_with(&["in or around the drive"]);
    cluster.command("import @ds2 /old").fails_with(&["in or around the drive", "ds2"]);
    cluster.command("import @nas /old --mode 600").fails_with(&["for a bucket"]);
    cluster.command("export /old @out").fails_with(&["no such file"]);

    fs::create_dir_all(path("nas/nas")).unwrap();
    fs::write(path("nas/nas/f"), "inner").unwrap();
    fs::write(path("nas/f"), "imported").unwrap();
    cluster.report("import @nas /old");
    symlink("nas", path("alias")).unwrap();
    for target in ["@nas", "@nas/new", "@alias/new", "@"] {
        cluster.command(&format!("export /old {target} --overwrite")).fails_with(&["still read from"]);
    }

    fs::create_dir_all(path("outside")).unwrap();
    fs::create_dir_all(path("out")).unwrap();
    fs::write(path("outside/f"), "not to be touched").unwrap();
    symlink("../outside", path("out/nas")).unwrap();
    symlink("../outside/f", path("out/f")).unwrap();
    let outside = describe(&path("outside"));
    cluster.command("export /old @out").fails_with(&["not everything"]);
    assert!(path("out/f").is_symlink());
    cluster.command("export /old @out --overwrite").fails_with(&["not everything"]);
    assert_eq!((fs::read(path("out/f")).unwrap(), describe(&path("outside"))), (b"imported".into(), outside));

    fs::write(path("nas/f"), "changed!").unwrap();
    cluster.command("export /old/f @torn").fails_with(&["not everything"]);
    assert!(crate::harness::is_empty(&path("torn")));
}
