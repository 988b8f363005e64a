//! A metadata server and a data server in this process, so that tests can use the client beside the commands.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::Parser;
use fanfs_config::Config;
use fanfs_control::Query;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::bench::client::{Client, Options};
use crate::cli::{Command, cluster, runtime, serve};

pub const FILE_BYTES: usize = 100_000;

pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn contents(name: &str) -> Bytes {
    name.bytes().cycle().take(FILE_BYTES).collect()
}

pub struct Node {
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

    pub fn outcome(self) -> anyhow::Result<()> {
        until("the node ends", || self.task.is_finished());
        self.runtime.block_on(self.task).unwrap()
    }

    pub fn stop(self) {
        self.stop.cancel();
        self.outcome().unwrap();
    }
}

pub struct Site {
    pub home: TempDir,
    pub nfs: SocketAddr,
    pub admin: SocketAddr,
}

fn free_address() -> SocketAddr {
    let mut host = [127; 4];
    host[1..].fill_with(|| rand::random_range(1..255));
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

impl Site {
    pub fn new() -> Self {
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

    pub fn metadata_server(&self, store: &str) -> Node {
        Node::start(self.metadata_config(store))
    }

    pub fn data_server(&self) -> Node {
        let settings = json!({"listen": free_address(), "join": [self.admin], "drives": ["drive"]});
        Node::start(self.config("ds", free_address(), settings))
    }

    pub fn command(&self, store: &str, words: &[&str]) -> anyhow::Result<()> {
        let config = self.metadata_config(store);
        let options = ["--config", config.to_str().unwrap()];
        Command::parse_from(["fanfs"].iter().chain(words).chain(&options)).run()
    }

    /// The configuration of the metadata server that was last started.
    pub fn loaded_config(&self) -> Config {
        Config::load(&self.home.path().join("mds")).unwrap()
    }

    /// Mounts once the data server has joined, which can end a restored store's first term.
    pub fn visit(&self, work: impl AsyncFnOnce(&Client)) {
        let (config, runtime) = (self.loaded_config(), runtime().unwrap());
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
}
