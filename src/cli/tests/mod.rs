//! `backup` and `restore` with real servers and file data, all in this process so that the client can be used.

mod stored;

use std::collections::BTreeSet;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::Parser;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{Command, backup, cluster, restore, serve, tasks};
use crate::bench::client::{Client, Error, Intent, Options};
use crate::config::Config;
use crate::control::Query;
use crate::store::Database;
use crate::xdr::nfs4::{Stability, Status};

const FILE_BYTES: usize = 100_000;

fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn contents(name: &str) -> Bytes {
    name.bytes().cycle().take(FILE_BYTES).collect()
}

struct Node {
    runtime: Runtime,
    stop: CancellationToken,
    task: JoinHandle<anyhow::Result<()>>,
}

impl Node {
    fn start(file: PathBuf) -> Self {
        let (runtime, stop) = (Runtime::new().unwrap(), CancellationToken::new());
        let task = runtime.spawn(serve::serve_until(Config::load_to_serve(&file).unwrap(), stop.clone()));
        Self { runtime, stop, task }
    }

    fn outcome(self) -> anyhow::Result<()> {
        until("the node ends", || self.task.is_finished());
        self.runtime.block_on(self.task).unwrap()
    }

    fn stop(self) {
        self.stop.cancel();
        self.outcome().unwrap();
    }
}

struct Site {
    home: TempDir,
    nfs: SocketAddr,
    admin: SocketAddr,
}

fn free_address() -> SocketAddr {
    let mut host = [127; 4];
    host[1..].fill_with(|| rand::random_range(1..255));
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

impl Site {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("secret"), [b's'; 32]).unwrap();
        fs::create_dir(home.path().join("drive")).unwrap();
        Self { home, nfs: free_address(), admin: free_address() }
    }

    fn config(&self, role: &str, admin: SocketAddr, settings: Value) -> PathBuf {
        let file = self.home.path().join(role);
        let config = json!({"name": role, "secret_file": "secret", "admin": admin, role: settings});
        fs::write(&file, config.to_string()).unwrap();
        file
    }

    fn metadata_config(&self, store: &str) -> PathBuf {
        let exports = json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": "rw", "secure": false}]);
        let policies = json!([{"path": "/", "copies": 1}]);
        let settings = json!({"listen": self.nfs, "store": store, "exports": exports, "policies": policies});
        self.config("mds", self.admin, settings)
    }

    fn metadata_server(&self, store: &str) -> Node {
        Node::start(self.metadata_config(store))
    }

    fn data_server(&self) -> Node {
        let settings = json!({"listen": free_address(), "join": [self.admin], "drives": ["drive"]});
        Node::start(self.config("ds", free_address(), settings))
    }

    fn command(&self, store: &str, words: &[&str]) -> anyhow::Result<()> {
        let config = self.metadata_config(store);
        let options = ["--config", config.to_str().unwrap()];
        match Command::parse_from(["fanfs"].iter().chain(words).chain(&options)) {
            Command::Backup(arguments) => backup::run(arguments),
            Command::Restore(arguments) => restore::run(arguments),
            Command::Task(command) => tasks::run(command),
            _ => panic!("{words:?} is not under test"),
        }
    }

    /// Mounts once the data server has joined, which can end a restored store's first term.
    fn visit(&self, work: impl AsyncFnOnce(&Client)) {
        let config = Config::load(&self.home.path().join("mds")).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        until("the data server is up", || {
            let status =
                runtime.block_on(cluster::ask(&[self.admin.to_string()], &config.secret, &Query::Status));
            status.is_ok_and(|json| {
                serde_json::from_slice::<Value>(&json).unwrap()["nodes"][0]["state"] == "up"
            })
        });
        let options =
            Options { server: self.nfs, path: "/".into(), connections: 1, slots: 4, use_layouts: false };
        runtime.block_on(async {
            let client = Client::mount(&options).await.unwrap();
            work(&client).await;
            client.unmount().await.unwrap();
        });
    }

    /// Which of these files' contents some object on the drive has.
    fn on_drive<'a>(&self, names: &[&'a str]) -> BTreeSet<&'a str> {
        let folders = fs::read_dir(self.home.path().join("drive/objects")).unwrap().flatten();
        let files = folders.flat_map(|folder| fs::read_dir(folder.path()).unwrap().flatten());
        let objects: Vec<_> = files.filter_map(|file| fs::read(file.path()).ok()).collect();
        let is_there = |name: &&str| objects.iter().any(|object| object.starts_with(&contents(name)));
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
    for (store, name) in [("folder", "first"), (&database.url(), "second"), ("another", "third")] {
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
