//! A data server with one drive in memory: the least that keeps the rules of the control link. It redirects nobody.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use fanfs_control::*;
use fanfs_layout::{ClusterId, DataHandle, DriveId, Epoch, HandleKey, ObjectId, Rights, Timestamp};
use fanfs_rpc::net::Listener;
use fanfs_rpc::{Call, Rejection, Service};
use fanfs_rt::clock;
use fanfs_xdr::nfs3::{self, ReadArgs, ReadOk, Reply, Stability, Status, WriteArgs, WriteOk};
use fanfs_xdr::{Decoder, Encoder, List};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::client::limits;
use super::{CONTROL_ADDRESS, Segment, address, secret, until};

const ADDRESS: SocketAddr = address(2, 2050);

#[derive(Default)]
struct Object {
    /// By offset; the rest are zero.
    bytes: BTreeMap<u64, u8>,
    length: u64,
    written_at: Timestamp,
}

/// Handles below these epochs are refused. It outlives its object.
#[derive(Clone, Copy, Default)]
struct Fences {
    reads: Epoch,
    writes: Epoch,
    first_is_not_last: bool,
}

#[derive(Default)]
struct Drive {
    cluster: Option<ClusterId>,
    id: Option<DriveId>,
    floor: Epoch,
    applied: Epoch,
    lease_ends: Option<Instant>,
    objects: BTreeMap<ObjectId, Object>,
    fences: BTreeMap<ObjectId, Fences>,
    silent: bool,
    holds_intents: bool,
    changes: ChangeLog,
    probes: usize,
    probed_objects: usize,
    clock_offset_seconds: i64,
    /// The size that it reports, all of it free, in place of a vast one.
    reported_bytes: Option<u64>,
    link: Option<Link>,
}

impl Drive {
    fn state(&self, target: ObjectRef) -> ObjectState {
        match self.objects.get(&target.object) {
            None if target.stored_length == 0 => ObjectState::Absent,
            Some(&Object { ref bytes, length, written_at }) if length >= target.stored_length => {
                ObjectState::Present(Contents {
                    length,
                    allocated_bytes: bytes.len() as u64,
                    written_at,
                    digest: None,
                })
            }
            _ => ObjectState::Lost,
        }
    }

    fn apply(&mut self, &Intent { epoch, target, action }: &Intent) -> ObjectState {
        // A repeated intent must not destroy what was written since.
        if epoch > self.applied {
            self.applied = epoch;
            let (fences, object) =
                (self.fences.entry(target.object).or_default(), self.objects.get_mut(&target.object));
            match (action, object) {
                (Action::MarkNotLast, _) => fences.first_is_not_last = true,
                (Action::Seal, Some(_)) => fences.writes = epoch,
                (Action::Truncate { length }, Some(object)) => {
                    (fences.reads, fences.writes) = (epoch, epoch);
                    object.bytes.split_off(&length);
                    object.length = object.length.min(length);
                }
                (Action::Punch { offset, length }, Some(object)) => {
                    (fences.reads, fences.writes) = (epoch, epoch);
                    object.bytes.retain(|at, _| !(offset..offset + length).contains(at));
                }
                (Action::Release, _) => (fences.reads, fences.writes) = (epoch, epoch),
                (Action::Delete, _)
                | (Action::Seal | Action::Truncate { .. } | Action::Punch { .. }, None) => {
                    (fences.reads, fences.writes) = (epoch, epoch);
                    self.objects.remove(&target.object);
                }
            }
        }
        if action == Action::Delete { ObjectState::Absent } else { self.state(target) }
    }

    /// The handle, its object's fences, and where in the object the I/O begins.
    fn admit(&self, signed: &[u8], offset: u64, count: u32) -> Result<(DataHandle, Fences, u64), Status> {
        let key = HandleKey::new(&secret(), self.cluster.unwrap());
        let handle = DataHandle::verify(signed, &key).ok_or(Status::BadHandle)?;
        let range = handle.range();
        assert!(range.start <= offset && offset + u64::from(count) <= range.end, "I/O stays in its segment");
        let fences = handle.object.and_then(|object| self.fences.get(&object)).copied().unwrap_or_default();
        let target = handle.object.map(|object| ObjectRef { object, stored_length: handle.stored_length });
        if handle.epoch < self.floor.max(fences.reads) {
            Err(Status::Stale)
        } else if target.is_some_and(|target| self.state(target) == ObjectState::Lost) {
            Err(Status::Io)
        } else {
            Ok((handle, fences, offset - range.start))
        }
    }

    fn read(&self, ReadArgs { handle, offset, count }: ReadArgs) -> Result<ReadOk, Status> {
        let (handle, fences, start) = self.admit(&handle, offset, count)?;
        let absent = Object::default();
        let object = handle.object.and_then(|object| self.objects.get(&object)).unwrap_or(&absent);
        let eof = handle.rights.contains(Rights::ENDS_FILE)
            && !fences.first_is_not_last
            && start + u64::from(count) >= object.length;
        let count = if eof { object.length.saturating_sub(start) } else { count.into() };
        let mut data = vec![0; count as usize];
        object.bytes.range(start..start + count).for_each(|(at, &byte)| data[(at - start) as usize] = byte);
        Ok(ReadOk { attributes: None, count: count as u32, eof, data: data.into() })
    }

    fn write(&mut self, WriteArgs { handle, offset, count, data, .. }: WriteArgs) -> Result<WriteOk, Status> {
        let (handle, fences, start) = self.admit(&handle, offset, count)?;
        assert!(handle.rights.contains(Rights::WRITE));
        if handle.epoch < fences.writes {
            return Err(Status::Stale);
        }
        let object = self.objects.entry(handle.object.unwrap()).or_default();
        object.bytes.extend((start..).zip(data));
        object.length = object.length.max(start + u64::from(count));
        object.written_at = clock::now::<Timestamp>().but_after(object.written_at);
        self.changes.note(handle.file, handle.object.unwrap());
        Ok(WriteOk { wcc: Default::default(), count, committed: Stability::FileSync, verifier: [0; 8] })
    }
}

impl Drive {
    fn pull(&mut self, target: &Position, source: &Position, length: u64) -> Result<Outcome, Status> {
        let (from, _, start) = self.admit(&source.handle, source.offset, 0)?;
        let (to, _, at) = self.admit(&target.handle, target.offset, 0)?;
        let original = &self.objects[&from.object.unwrap()].bytes;
        let bytes: Vec<_> =
            original.range(start..start + length).map(|(it, &byte)| (it - start + at, byte)).collect();
        let object = self.objects.entry(to.object.unwrap()).or_default();
        object.bytes.extend(bytes);
        object.length = object.length.max(at + length);
        self.changes.note(to.file, to.object.unwrap());
        Ok(Outcome::Stored(Contents::default()))
    }
}

pub struct DataServer(Mutex<Drive>);

impl DataServer {
    pub(super) async fn start() -> Arc<Self> {
        let server = Arc::new(Self(Mutex::default()));
        let listener = Listener::bind(ADDRESS).await.unwrap();
        tokio::spawn(fanfs_rpc::serve(listener, server.clone(), limits(), CancellationToken::new()));
        let member = server.clone();
        tokio::spawn(async move {
            loop {
                if !member.0.lock().silent
                    && let Ok(link) = Link::connect(CONTROL_ADDRESS, &secret(), member.clone()).await
                {
                    member.stay_joined(&link).await;
                    link.connection().close();
                }
                sleep(HEARTBEAT_INTERVAL / 5).await;
            }
        });
        server
    }

    async fn join(&self, link: &Link) -> Option<DriveId> {
        loop {
            let identity =
                self.0.lock().cluster.map(|cluster| DriveIdentity { cluster, uuid: DriveUuid([1; 16]) });
            let drives = List(vec![JoiningDrive {
                path: "/drive".into(),
                identity,
                epoch: self.0.lock().applied,
                newest_object: ObjectId::default(),
                has_restarted: false,
                metadata: Default::default(),
            }]);
            let reply = link
                .call(&Join {
                    is_beside_metadata: false,
                    tier: Default::default(),
                    name: "node".into(),
                    address: Advertised::At(ADDRESS),
                    other_addresses: List::default(),
                    failure_domain: "node".into(),
                    local_clients: List::default(),
                    drives,
                })
                .await
                .ok()?;
            let drive = &mut *self.0.lock();
            match reply {
                JoinReply::Format { cluster } => drive.cluster = Some(cluster),
                JoinReply::Accepted { floor, drives, .. } => {
                    (drive.floor, drive.id) = (floor, Some(drives[0]));
                    return drive.id;
                }
                JoinReply::Refused { reason } | JoinReply::Standby { reason } => {
                    panic!("the data server was refused: {reason}")
                }
                JoinReply::Recovering => unreachable!("only `recover` says so"),
            }
        }
    }

    async fn stay_joined(&self, link: &Link) -> Option<()> {
        let (drive, condition) = (self.join(link).await?, DriveCondition::Healthy);
        self.0.lock().link = Some(link.clone());
        loop {
            let bytes = self.0.lock().reported_bytes.unwrap_or(1 << 60);
            let report = DriveReport {
                drive,
                condition,
                filesystem: 1,
                total_bytes: bytes,
                free_bytes: bytes,
                is_saturated: false,
                is_slow: false,
            };
            let sent_at = Instant::now();
            let clock_offset_seconds = self.0.lock().clock_offset_seconds;
            let heartbeat = Heartbeat { drives: List(vec![report]), clock_offset_seconds };
            if !self.0.lock().silent && link.call(&heartbeat).await.ok()?.lease == Lease::Granted {
                self.0.lock().lease_ends = Some(sent_at + LEASE);
            }
            if tokio::time::timeout(HEARTBEAT_INTERVAL, link.connection().closed()).await.is_ok() {
                return None;
            }
        }
    }

    pub async fn complain(&self, complaint: Complaint) {
        let link = self.0.lock().link.clone().unwrap();
        link.call(&complaint).await.unwrap();
    }

    /// As at the first write under `layout` that comes `from` there.
    pub async fn introduce(&self, layout: &Segment, from: SocketAddr) {
        let key = HandleKey::new(&secret(), self.0.lock().cluster.unwrap());
        let DataHandle { file, writer, epoch, .. } = DataHandle::verify(&layout.handle.0, &key).unwrap();
        self.complain(Complaint::Introduction { file, writer: writer.unwrap(), granted_at: epoch, from })
            .await;
    }

    pub fn has_lease(&self) -> bool {
        self.0.lock().lease_ends.is_some_and(|end| Instant::now() < end)
    }

    pub fn report_size(&self, bytes: u64) {
        self.0.lock().reported_bytes = Some(bytes);
    }

    /// Cuts it off from the metadata server. Clients still reach it.
    pub fn set_silent(&self, silent: bool) {
        self.0.lock().silent = silent;
    }

    /// While held, intents wait unapplied, as behind a slow drive. Heartbeats go on.
    pub fn hold_intents(&self, held: bool) {
        self.0.lock().holds_intents = held;
    }

    pub fn set_clock_offset(&self, seconds: i64) {
        self.0.lock().clock_offset_seconds = seconds;
    }

    /// Gives every object this stamp of its last write.
    pub fn set_stamps(&self, written_at: Timestamp) {
        self.0.lock().objects.values_mut().for_each(|object| object.written_at = written_at);
    }

    pub fn lose_objects(&self) {
        self.0.lock().objects.clear();
    }

    /// Forgets which objects have changed, as a restart does.
    pub fn forget_changes(&self) {
        self.0.lock().changes = ChangeLog::default();
    }

    /// Gives how many objects all probes so far have named.
    pub fn probed_object_count(&self) -> usize {
        self.0.lock().probed_objects
    }

    pub fn object_count(&self) -> usize {
        self.0.lock().objects.len()
    }

    pub fn probe_count(&self) -> usize {
        self.0.lock().probes
    }
}

impl Handler for DataServer {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        let stalled = |drive: &Drive| drive.silent || drive.holds_intents && procedure == Procedure::Apply;
        until("the data server goes on", || !stalled(&self.0.lock())).await;
        let drive = &mut *self.0.lock();
        let states = match procedure {
            _ if link.connection().is_closed() => return Err(Rejection::SystemError),
            Procedure::Apply => {
                arguments.get::<Apply>()?.intents.iter().map(|intent| drive.apply(intent)).collect()
            }
            Procedure::Probe | Procedure::Trim => {
                let Probe { objects, .. } = arguments.get()?;
                drive.probes += 1;
                drive.probed_objects += objects.len();
                objects.iter().map(|&target| drive.state(target)).collect()
            }
            Procedure::ListChanges => {
                let ListChanges { file, since, .. } = arguments.get()?;
                drive.probes += 1;
                return Ok(Encoder::of(&ChangesReply::Changes(drive.changes.list(file, since))));
            }
            Procedure::DsTask if let DsTask::Pull { target, source, length, .. } = arguments.get()? => {
                return Ok(Encoder::of(&drive.pull(&target, &source, length).unwrap_or(Outcome::Again)));
            }
            Procedure::Ping => return Ok(Encoder::default()),
            _ => return Err(Rejection::ProcedureUnavailable),
        };
        Ok(Encoder::of(&DriveReply::Objects(states)))
    }
}

impl Service for DataServer {
    async fn call(self: Arc<Self>, mut call: Call) -> Result<Encoder, Rejection> {
        until("the data server has a lease", || self.has_lease()).await;
        let drive = &mut *self.0.lock();
        match nfs3::Procedure::from_number(call.procedure) {
            Some(nfs3::Procedure::Read) => Ok(Encoder::of(&Reply(drive.read(call.arguments.get()?)))),
            Some(nfs3::Procedure::Write) => Ok(Encoder::of(&Reply(drive.write(call.arguments.get()?)))),
            _ => Err(Rejection::ProcedureUnavailable),
        }
    }
}
