//! A whole server, on a disk in memory, with buckets and imported sources behind it.

mod reads;
mod seaweed;
mod tasks;

use bytes::Bytes;
use fanfs_control::{
    Action, Bucket, DriveReply, DsTask, FileEnd, Location, Original, Outcome, Peers, Position, RemoteCopy,
    RemoteFault, RemoteOutcome, RemoteTask, Source, Stamp,
};
use fanfs_layout::Epoch;
use fanfs_remote::Buckets;
use fanfs_rpc::net::memory::{Installation, Network};
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs3::{Procedure, ReadArgs, ReadOk, Stability, Status, WriteArgs, WriteOk};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tokio::time::{Instant, sleep};

use super::*;
use crate::simulated::{Condition, MemoryBucket, MemoryDisk, SimulatedServer};

/// The file offset of the objects' first byte, and the length of their segment.
const BASE: u64 = 64 * MIB;
const KIB: u64 = 1 << 10;

fn pattern(length: u64) -> Bytes {
    let period: Vec<u8> = (1..=251).collect();
    Bytes::from(period.repeat(length as usize / 251 + 1)).slice(..length as usize)
}

fn at(object: u64, rights: Rights, offset: u64) -> Position {
    let handle = DataHandle { stripe: Stripe::from_bytes(BASE).unwrap(), ..handle(object, rights) };
    Position { handle: signed(handle).data.to_vec().into(), offset: BASE + offset }
}

fn is_bad(outcome: &RemoteOutcome) -> bool {
    matches!(outcome, RemoteOutcome::Remote(RemoteFault::Bad { .. }))
}

fn is_away(outcome: &RemoteOutcome) -> bool {
    matches!(outcome, RemoteOutcome::Remote(RemoteFault::Away { .. }))
}

struct Rig {
    mds: Arc<MockMds>,
    server: SimulatedServer,
    disk: MemoryDisk,
    address: SocketAddr,
    registry: Registry,
    peers: Peers,
    bucket: Bucket,
}

impl Rig {
    async fn start(buckets: impl Into<Buckets>) -> Self {
        let (mds, disk, registry) = (MockMds::start().await, MemoryDisk::new(1), Registry::new());
        let listen = SocketAddr::from(([127, 0, 0, 2], 0));
        let ds = DsConfig {
            tier: Default::default(),
            listen,
            advertise: Vec::new(),
            join: vec![mds.address.to_string()],
            drives: vec!["/drive".into()],
            engine: Engine::Auto,
            failure_domain: None,
            local_clients: Vec::new(),
        };
        let config = Config { name: "node".into(), secret: secret(), admin: listen, mds: None, ds: None };
        let disks = std::slice::from_ref(&disk);
        let server =
            SimulatedServer::start_with(&config, &ds, (disks, Default::default()), &registry, buckets)
                .await
                .unwrap();
        until(|| server.is_ready()).await;
        let fanfs_control::Advertised::At(address) = mds.script().joins[0].address else { unreachable!() };
        let bucket = Bucket::at("s3://cold/fanfs");
        Self { mds, server, disk, address, registry, peers: Peers::new(TIMEOUT), bucket }
    }

    async fn write(&self, object: u64, offset: u64, data: &Bytes) {
        for start in (0..data.len()).step_by(MIB as usize) {
            let data = data.slice(start..data.len().min(start + MIB as usize));
            let Position { handle, offset } = at(object, Rights::WRITE, offset + start as u64);
            let (count, stable) = (data.len() as u32, Stability::FileSync);
            let write =
                Encoder::of(&WriteArgs { handle: fanfs_xdr::Opaque(handle), offset, count, stable, data });
            self.peers.call::<WriteOk>(self.address, Procedure::Write, write).await.unwrap().0.unwrap();
        }
    }

    async fn read_at(&self, Position { handle, offset }: Position, count: u64) -> Result<ReadOk, Status> {
        let read = Encoder::of(&ReadArgs { handle: fanfs_xdr::Opaque(handle), offset, count: count as u32 });
        self.peers.call::<ReadOk>(self.address, Procedure::Read, read).await.unwrap().0
    }

    async fn read_through(&self, object: u64, offset: u64, count: u64) -> Result<Bytes, Status> {
        Ok(self.read_at(at(object, Rights::REMOTE, offset), count).await?.data)
    }

    async fn read_all(&self, object: u64, rights: Rights, length: u64) -> Vec<u8> {
        let mut data = Vec::new();
        for start in (0..length).step_by(MIB as usize) {
            let read = self.read_at(at(object, rights, start), MIB.min(length - start)).await;
            data.extend_from_slice(&read.unwrap().data);
        }
        data
    }

    async fn order(&self, ds_task: RemoteTask) -> RemoteOutcome {
        self.mds.link().call(&ds_task).await.unwrap()
    }

    fn archived(&self, object: u64, length: u64) -> RemoteCopy {
        RemoteCopy::at(Location::Archived { bucket: self.bucket.clone(), key: object.to_string() }, length)
    }

    async fn upload(&self, object: u64, length: u64) -> RemoteOutcome {
        let to = self.archived(object, length);
        self.order(RemoteTask::Upload { source: at(object, Rights::empty(), 0), to }).await
    }

    async fn fetch(&self, object: u64, from: &RemoteCopy) -> RemoteOutcome {
        let target = at(object, Rights::WRITE, 0);
        self.order(RemoteTask::Fetch { target, from: from.clone(), length: from.length }).await
    }

    async fn erase(&self, object: u64) -> RemoteOutcome {
        self.order(RemoteTask::Erase { bucket: self.bucket.clone(), key: object.to_string() }).await
    }

    /// Writes and uploads an object, and has the metadata server describe it.
    async fn archive(&self, object: u64, data: &Bytes) -> RemoteCopy {
        self.write(object, 0, data).await;
        assert_eq!(self.upload(object, data.len() as u64).await, RemoteOutcome::Done);
        self.describe(object, self.archived(object, data.len() as u64))
    }

    fn describe(&self, object: u64, copy: RemoteCopy) -> RemoteCopy {
        self.mds.script().remotes.insert(ObjectId(object), copy.clone());
        copy
    }

    fn take_troubles(&self) -> Vec<RemoteOutcome> {
        self.mds.script().troubles.drain(..).map(|trouble| RemoteOutcome::Remote(trouble.fault)).collect()
    }
}

fn key(object: u64) -> Path {
    format!("fanfs/{object}").into()
}

fn imported(source: Source, stamp: Stamp, offset: u64, length: u64) -> RemoteCopy {
    RemoteCopy::at(Location::Imported(Original { source, path: "file".into(), offset, stamp }), length)
}

/// Starts a rig on a network in memory, for a paused clock.
async fn simulated() -> (Installation, Rig, MemoryBucket) {
    let (network, bucket) = (Network::install(), MemoryBucket::default());
    (network, Rig::start(&bucket).await, bucket)
}
