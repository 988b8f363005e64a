//! Whole data servers on loopback and real directories, between a mock metadata server and a third party's client.

mod clients;
mod joining;
mod mock;
mod remote;
mod simulation;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fanfs_config::{Config, DsConfig, Engine};
use fanfs_layout::{DataHandle, DriveId, FileId, HandleKey, ObjectId, Rights, SegmentIndex, Stripe};
use fanfs_rpc::net::Listener;
use nfs3_client::Nfs3Client;
use nfs3_client::tokio::TokioIo;
use nfs3_types::nfs3::{
    COMMIT3args, Nfs3Option, Nfs3Result, READ3args, WRITE3args, WRITE3resok, nfs_fh3, nfsstat3, stable_how,
};
use nfs3_types::xdr_codec::Opaque;
use prometheus::{Registry, TextEncoder};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use self::mock::{CLUSTER, FLOOR, MockMds, secret};
use super::DataServer;
use super::drive::format;
use crate::disk::LocalDisk;

const MIB: u64 = 1 << 20;
const SEGMENT_BYTES: u64 = 2 * MIB;
/// A timeout that only a test that has failed reaches.
const TIMEOUT: Duration = Duration::from_secs(60);

async fn until(mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, wait).await.expect("the condition came true");
}

async fn loopback() -> Listener {
    Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap()
}

/// Makes a drive that is formatted beforehand, with a journal that is quicker to write than one to suit the disk.
async fn small_drive() -> TempDir {
    let directory = TempDir::new().unwrap();
    format(&LocalDisk::new(directory.path()).unwrap(), CLUSTER, 4 * MIB).await.unwrap();
    directory
}

struct Node {
    server: Arc<DataServer>,
    address: SocketAddr,
    registry: Registry,
    stop: CancellationToken,
    running: JoinHandle<anyhow::Result<()>>,
}

impl Node {
    async fn start(mds: SocketAddr, drives: &[&TempDir], engine: Engine) -> anyhow::Result<Self> {
        Self::start_on(mds, drives.iter().map(|directory| directory.path().into()).collect(), engine).await
    }

    async fn start_on(mds: SocketAddr, drives: Vec<PathBuf>, engine: Engine) -> anyhow::Result<Self> {
        let (listener, registry, stop) = (loopback().await, Registry::new(), CancellationToken::new());
        let address = listener.local_addr();
        let ds = DsConfig {
            tier: Default::default(),
            listen: address,
            advertise: Vec::new(),
            join: vec![mds.to_string()],
            drives,
            engine,
            failure_domain: None,
            local_clients: Vec::new(),
        };
        let config = Config { name: "node".into(), secret: secret(), admin: address, mds: None, ds: None };
        let server = DataServer::open(&config, &ds, listener, &registry).await?;
        let running = tokio::spawn(server.clone().run(stop.clone()));
        Ok(Self { server, address, registry, stop, running })
    }

    async fn ready(mds: &MockMds, drives: &[&TempDir], engine: Engine) -> Self {
        let node = Self::start(mds.address, drives, engine).await.unwrap();
        until(|| node.server.is_ready()).await;
        node
    }

    async fn client(&self) -> Client {
        Client(Nfs3Client::new(TokioIo::new(TcpStream::connect(self.address).await.unwrap())))
    }

    fn has_metric(&self, line: &str) -> bool {
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap()
            .lines()
            .any(|found| found == line)
    }

    async fn stop(self) {
        self.stop.cancel();
        self.running.await.unwrap().unwrap();
    }

    async fn kill(self) {
        self.running.abort();
        assert!(self.running.await.is_err());
    }
}

/// A handle for the second segment of a file, so that file offsets differ from the object's.
fn handle(object: u64, rights: Rights) -> DataHandle {
    DataHandle {
        followers: Default::default(),
        file: FileId(1),
        segment: SegmentIndex(1),
        stripe: Stripe::from_bytes(SEGMENT_BYTES).unwrap(),
        object: Some(ObjectId(object)),
        drive: DriveId(0),
        epoch: FLOOR,
        rights,
        stored_length: 0,
        writer: None,
    }
}

fn signed(handle: DataHandle) -> nfs_fh3 {
    nfs_fh3 { data: Opaque::owned(handle.sign(&HandleKey::new(&secret(), CLUSTER)).to_vec()) }
}

fn outcome<T, E>(result: Nfs3Result<T, E>) -> Result<T, nfsstat3> {
    match result {
        Nfs3Result::Ok(results) => Ok(results),
        Nfs3Result::Err((status, _)) => Err(status),
    }
}

struct Client(Nfs3Client<TokioIo<TcpStream>>);

impl Client {
    /// The bytes, and whether the file ends there.
    async fn read(
        &mut self,
        handle: DataHandle,
        offset: u64,
        count: u32,
    ) -> Result<(Vec<u8>, bool), nfsstat3> {
        let read = outcome(self.0.read(&READ3args { file: signed(handle), offset, count }).await.unwrap())?;
        assert!(matches!(read.file_attributes, Nfs3Option::Some(_)));
        assert_eq!(read.count as usize, read.data.len());
        Ok((read.data.into_owned(), read.eof))
    }

    async fn write(
        &mut self,
        handle: DataHandle,
        offset: u64,
        data: &[u8],
        stable: stable_how,
    ) -> Result<WRITE3resok, nfsstat3> {
        let (count, data) = (data.len() as u32, Opaque::borrowed(data));
        outcome(
            self.0.write(&WRITE3args { file: signed(handle), offset, count, stable, data }).await.unwrap(),
        )
    }

    async fn commit(&mut self, handle: DataHandle) -> Result<[u8; 8], nfsstat3> {
        let commit = self.0.commit(&COMMIT3args { file: signed(handle), offset: 0, count: 0 }).await;
        outcome(commit.unwrap()).map(|commit| commit.verf.0)
    }
}
