//! `backup` and `restore` with file data.

use std::collections::BTreeSet;
use std::fs;

use fanfs_testkit::Database;
use fanfs_xdr::nfs4::{Stability, Status};

use super::site::{FILE_BYTES, Site, contents, until};
use crate::bench::client::{Client, Error, Intent};

impl Site {
    /// Which of these files' contents some object on the drive has.
    fn on_drive<'a>(&self, names: &[&'a str]) -> BTreeSet<&'a str> {
        let directories = fs::read_dir(self.home.path().join("drive/objects")).unwrap().flatten();
        let directories = directories.map(|it| it.path()).chain([self.home.path().join("drive/bundles")]);
        let files = directories.flat_map(|directory| fs::read_dir(directory).unwrap().flatten());
        let files: Vec<_> = files.filter_map(|file| fs::read(file.path()).ok()).collect();
        let is_there = |name: &&str| {
            let contents = contents(name);
            files.iter().any(|file| file.windows(FILE_BYTES).step_by(4096).any(|bytes| bytes == contents))
        };
        names.iter().copied().filter(is_there).collect()
    }
}

async fn write(client: &Client, name: &str) {
    let file = client.open(client.root(), name, Intent::Write).await.unwrap();
    file.write(0, contents(name), Stability::FileSync).await.unwrap();
    file.close().await.unwrap();
}

/// Whether the file has what [`write`] gave it.
async fn is_intact(client: &Client, name: &str) -> Result<bool, Option<Status>> {
    let read = async {
        let file = client.open(client.root(), name, Intent::Read).await?;
        let data = file.read(0, FILE_BYTES as u32).await;
        file.close().await?;
        data
    };
    read.await.map(|data| data == contents(name)).map_err(|error: Error| error.status())
}

#[test]
fn a_restore_keeps_newer_data_on_the_drives_and_reports_what_is_gone() {
    let (site, database) = (Site::new(), Database::new());
    let backup = site.home.path().join("backup");
    let backup = backup.to_str().unwrap();
    let (mds, ds) = (site.metadata_server("lost"), site.data_server());
    site.visit(async |client| {
        write(client, "kept").await;
        write(client, "deleted").await;
    });
    site.command("lost", &["backup", backup]).unwrap();
    site.visit(async |client| {
        write(client, "newer").await;
        client.remove(client.root(), "deleted").await.unwrap();
    });
    until("it is deleted", || site.on_drive(&["deleted"]).is_empty());
    mds.stop();

    // These follow each other too closely for the clock to give them different terms.
    let mut written = vec!["kept", "newer"];
    for (store, name) in [("directory", "first"), (&database.url(), "second"), ("another", "third")] {
        site.command(store, &["restore", backup]).unwrap();
        let mds = site.metadata_server(store);
        site.visit(async |client| {
            assert_eq!(is_intact(client, "kept").await, Ok(true));
            assert_eq!(is_intact(client, "deleted").await, Err(Some(Status::Io)));
            assert_eq!(is_intact(client, "newer").await, Err(Some(Status::NoEnt)));
            // With the backup's counters these would take the objects of newer files.
            write(client, "passing").await;
            write(client, name).await;
            client.remove(client.root(), "passing").await.unwrap();
            assert_eq!(is_intact(client, name).await, Ok(true));
        });
        until("it is deleted", || site.on_drive(&["passing"]).is_empty());
        assert!(site.command(store, &["fsck"]).is_err(), "a file is lost");
        mds.stop();
        written.push(name);
        assert_eq!(site.on_drive(&written), written.iter().copied().collect());
    }

    let mds = site.metadata_server("another");
    site.visit(async |client| client.remove(client.root(), "deleted").await.unwrap());
    site.command("another", &["fsck", "--discard-newer"]).unwrap();
    until("only named data is left", || site.on_drive(&written) == ["kept", "third"].into());
    mds.stop();
    ds.stop();
}

#[test]
fn an_empty_store_of_either_kind_gets_no_hold_on_a_drive() {
    let (site, database) = (Site::new(), Database::new());
    let (mds, ds) = (site.metadata_server("own"), site.data_server());
    site.visit(async |client| write(client, "file").await);
    ds.stop();
    mds.stop();

    for store in ["empty", &database.url()] {
        let stranger = site.metadata_server(store);
        let refusal = site.data_server().outcome().unwrap_err();
        assert!(format!("{refusal:#}").contains("the metadata store is not its own"), "{refusal:#}");
        stranger.stop();
    }
    let (mds, ds) = (site.metadata_server("own"), site.data_server());
    site.visit(async |client| assert_eq!(is_intact(client, "file").await, Ok(true)));
    ds.stop();
    mds.stop();
}
