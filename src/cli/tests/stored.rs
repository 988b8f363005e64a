//! Volumes that earlier builds have stored, in `tests/fixtures`. Every later build must open them whole.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::{fs, process};

use bytes::Bytes;
use fanfs_control::Query;
use fanfs_control::quota::{QuotaList, QuotaQuery};
use fanfs_rpc::NoService;
use fanfs_xdr::nfs4::{Attributes, CreateArgs, CreateType, LinkArgs, PutFhArgs, SaveFhArgs};
use fanfs_xdr::nfs4::{
    FileHandle, GetXattrArgs, ReadLinkArgs, SetXattrArgs, SetXattrMode, Stability, Status,
};
use fanfs_xdr::{Opaque, Xdr};

use super::site::{FILE_BYTES, Site, contents};
use crate::bench::client::{Client, Compound, Intent, Session, SessionOptions};
use crate::cli::cluster;

const FIXTURES: &str = "tests/fixtures";
/// An offset in the second segment, behind a hole.
const FAR_OFFSET: u64 = 65 << 20;
const QUOTA_BYTES: u64 = 1 << 30;

fn shell(directory: &Path, script: &str, archive: &Path) {
    let mut command = process::Command::new("sh");
    command.args(["-ec", script]).arg(std::path::absolute(archive).unwrap()).current_dir(directory);
    assert!(command.status().unwrap().success(), "{script}");
}

impl Site {
    /// A session for the calls that [`Client`] lacks.
    async fn session(&self) -> Arc<Session> {
        let options = SessionOptions { minor_version: 2, ..SessionOptions::new(self.nfs) };
        Session::connect(&options, Arc::new(NoService)).await.unwrap()
    }
}

async fn put(client: &Client, directory: &FileHandle, name: &str, offset: u64, data: Bytes) {
    let file = client.open(directory, name, Intent::Write).await.unwrap();
    file.write(offset, data, Stability::FileSync).await.unwrap();
    file.close().await.unwrap();
}

async fn get(client: &Client, directory: &FileHandle, name: &str, offset: u64) -> Bytes {
    let file = client.open(directory, name, Intent::Read).await.unwrap();
    let data = file.read(offset, FILE_BYTES as u32).await.unwrap();
    file.close().await.unwrap();
    data
}

async fn find(client: &Client, directory: &FileHandle, name: &str) -> FileHandle {
    client.lookup(directory, name).await.unwrap().0
}

#[test]
#[ignore = "writes this version's volume to tests/fixtures; never run it again for a version that is released"]
fn store_a_volume() {
    let site = Site::new();
    let (mds, ds) = (site.metadata_server("store"), site.data_server());
    site.visit(async |client| {
        let directory = client.make_directory(client.root(), "project").await.unwrap();
        for (name, offset) in
            [("kept", 0), ("changed", 0), ("removed", 0), ("sparse", 0), ("sparse", FAR_OFFSET)]
        {
            put(client, &directory, name, offset, contents(name)).await;
        }
        put(client, &directory, "small", 0, "small".into()).await;
        let (kept, session) = (find(client, &directory, "kept").await, site.session().await);
        let xattr = SetXattrArgs { mode: SetXattrMode::Create, name: "origin".into(), value: "lab".into() };
        let link = CreateArgs {
            kind: CreateType::Symlink("kept".into()),
            name: "symlink".into(),
            attributes: Attributes::default(),
        };
        let calls = Compound::at(&kept).then(xattr).then(SaveFhArgs).then(PutFhArgs(directory.clone()));
        let results = session.call(&calls.then(LinkArgs("link".into())).then(link)).await.unwrap();
        assert_eq!(results.status, Status::Ok);
        session.destroy().await.unwrap();
        fs::write(site.home.path().join("handle"), directory.to_bytes()).unwrap();
    });
    site.command("store", &["quota", "set", "/project", "--bytes", "1GiB"]).unwrap();
    site.command("store", &["snapshot", "create", "/project", "first"]).unwrap();
    site.visit(async |client| {
        let directory = find(client, client.root(), "project").await;
        put(client, &directory, "changed", 0, contents("later")).await;
        client.remove(&directory, "removed").await.unwrap();
    });
    site.command("store", &["wait"]).unwrap();
    site.command("store", &["backup", site.home.path().join("backup").to_str().unwrap()]).unwrap();
    mds.stop();
    ds.stop();

    // The journals are mostly zeros.
    let pack = "find . -type f -size +64k -exec fallocate --dig-holes {} \\;
        tar --sparse --owner=0 --group=0 --numeric-owner -czf \"$0\" store drive handle backup";
    let archive = format!("{FIXTURES}/volume-{}.tar.gz", env!("CARGO_PKG_VERSION"));
    shell(site.home.path(), pack, archive.as_ref());
}

async fn check_files(site: &Site, client: &Client, directory: &FileHandle) {
    let mut names = BTreeSet::new();
    client
        .list(directory, |name, _| _ = names.insert(String::from_utf8_lossy(name).into_owned()))
        .await
        .unwrap();
    assert_eq!(Vec::from_iter(names), ["changed", "kept", "link", "small", "sparse", "symlink"]);
    let first = find(client, &find(client, directory, ".snapshot").await, "first").await;
    assert_eq!(get(client, directory, "changed", 0).await, contents("later"));
    for name in ["changed", "removed"] {
        assert_eq!(get(client, &first, name, 0).await, contents(name));
    }
    assert_eq!(find(client, directory, "link").await, find(client, directory, "kept").await);

    let session = site.session().await;
    for directory in [directory, &first] {
        for (name, offset) in [("kept", 0), ("sparse", 0), ("sparse", FAR_OFFSET)] {
            assert_eq!(get(client, directory, name, offset).await, contents(name));
        }
        assert_eq!(get(client, directory, "sparse", 1 << 20).await, vec![0; FILE_BYTES]);
        assert_eq!(get(client, directory, "small", 0).await, "small");
        let xattr = Compound::at(&find(client, directory, "kept").await).then(GetXattrArgs("origin".into()));
        assert_eq!(session.call_at(&xattr).await.unwrap().take::<GetXattrArgs>().unwrap().0, "lab");
        let link = Compound::at(&find(client, directory, "symlink").await).then(ReadLinkArgs);
        assert_eq!(session.call_at(&link).await.unwrap().take::<ReadLinkArgs>().unwrap().0, "kept");
    }
    session.destroy().await.unwrap();

    let config = site.loaded_config();
    let json = cluster::ask(&[site.admin.to_string()], &config.secret, &Query::Quota(QuotaQuery::List)).await;
    let QuotaList { quotas } = serde_json::from_slice(&json.unwrap()).unwrap();
    let limits: Vec<_> = quotas.iter().map(|quota| (quota.path.as_str(), quota.bytes_limit)).collect();
    assert_eq!(limits, [("/project", Some(QUOTA_BYTES))]);
}

/// Checks a stored volume with `store` as its own store, or with its backup restored there.
fn open_whole(archive: &Path, store: &str) {
    let site = Site::new();
    shell(site.home.path(), "tar --no-same-owner -xzf \"$0\"", archive);
    let is_restored = !site.home.path().join(store).exists();
    if is_restored {
        site.command(store, &["restore", site.home.path().join("backup").to_str().unwrap()]).unwrap();
    }
    let (mds, ds) = (site.metadata_server(store), site.data_server());
    site.visit(async |client| {
        let directory = find(client, client.root(), "project").await;
        let stored: FileHandle =
            Opaque::from_bytes(fs::read(site.home.path().join("handle")).unwrap().into()).unwrap();
        // A restore makes clients mount again.
        check_files(&site, client, if is_restored { &directory } else { &stored }).await;
        put(client, &directory, "kept", 0, contents("newer")).await;
        assert_eq!(get(client, &directory, "link", 0).await, contents("newer"));
    });
    for check in ["fsck", "scrub"] {
        site.command(store, &[check]).unwrap();
    }
    mds.stop();
    ds.stop();
}

#[test]
fn every_stored_volume_opens_whole_and_so_does_its_backup() {
    let files = fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path());
    let archives: Vec<_> = files.filter(|file| file.to_string_lossy().ends_with(".tar.gz")).collect();
    assert!(!archives.is_empty());
    for archive in archives {
        open_whole(&archive, "store");
        open_whole(&archive, "restored");
    }
}
