//! A client machine with a hard mount, which acts on faults as Linux does, and is never kinder.
//!
//! [`session`] carries calls to the metadata server, and reclaims after its restart. [`layouts`] are cached for as
//! long as a file is open, and lead to the [`data_servers`]. Written [`pages`] are kept until a COMMIT has vouched for
//! them, and keep their file's [`opens`] alive meanwhile.

mod callbacks;
mod data_servers;
mod layouts;
mod opens;
mod pages;
mod session;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_mds::harness::{Request, attribute, bytes, making, owner, unlocking};
use fanfs_rpc::Connection;
use fanfs_rt::rng::{HashMap, HashSet};
use fanfs_xdr::Decoder;
use fanfs_xdr::nfs4::*;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use self::layouts::Layouts;
use self::opens::Open;
use self::pages::Pages;
use self::session::Link;
use super::cluster::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Layouts,
    Proxy,
}

pub struct Machine {
    pub host: Host,
    route: Route,
    link: tokio::sync::Mutex<Link>,
    /// The open files, in the order of their opening, since handles differ from one run to the next.
    open_files: Mutex<LinkedHashMap<FileHandle, Arc<File>>>,
    devices: Mutex<HashMap<DeviceId, SocketAddr>>,
    data_servers: Mutex<HashMap<SocketAddr, Connection>>,
    /// The session, slot and sequence id of each call to the metadata server that has no reply yet.
    awaited_calls: Mutex<HashSet<(SessionId, u32, u32)>>,
    last_number: Mutex<u64>,
    recall_count: Mutex<u64>,
    refusal_count: Mutex<u64>,
    stuck_time: Mutex<Duration>,
}

/// What a machine has of one file, however often it has opened that.
pub struct File {
    machine: Arc<Machine>,
    handle: FileHandle,
    path: Mutex<String>,
    opens: Mutex<Vec<Open>>,
    /// The stateid of the lock on the whole file.
    lock: Mutex<Option<StateId>>,
    layouts: Mutex<Layouts>,
    /// A lock that is taken to get or return layouts.
    negotiating: tokio::sync::Mutex<()>,
    pages: Pages,
}

/// Makes the directory of `path` current, and gives the last name.
fn in_directory_of(path: &str) -> (Request, &str) {
    let (directory, name) = path.rsplit_once('/').unwrap();
    let names = directory.split('/').skip(1);
    (names.fold(Request::of(PutRootFhArgs), |request, name| request.then(LookupArgs(bytes(name)))), name)
}

fn locking(open_stateid: StateId, reclaim: bool) -> LockArgs {
    let locker = Locker::New { open_seqid: 0, open_stateid, lock_seqid: 0, owner: owner("locker") };
    LockArgs { kind: LockType::Write, reclaim, offset: 0, length: LENGTH_ALL, locker }
}

impl Machine {
    pub fn mount(host: Host, route: Route) -> Arc<Self> {
        let machine = Arc::new(Self {
            host,
            route,
            link: Default::default(),
            open_files: Default::default(),
            devices: Default::default(),
            data_servers: Default::default(),
            awaited_calls: Default::default(),
            last_number: Default::default(),
            recall_count: Default::default(),
            refusal_count: Default::default(),
            stuck_time: Default::default(),
        });
        fanfs_rt::task::spawn(machine.clone().keep_lease());
        fanfs_rt::task::spawn(machine.clone().write_back_regularly());
        machine
    }

    fn next_number(&self) -> u64 {
        let last = &mut *self.last_number.lock();
        *last += 1;
        *last
    }

    pub fn recall_count(&self) -> u64 {
        *self.recall_count.lock()
    }

    /// How many of its WRITEs and COMMITs a data server has answered with an error.
    pub fn refusal_count(&self) -> u64 {
        *self.refusal_count.lock()
    }

    /// How long it has waited for what no recall ends: first connections, and COMMITs under a layout being returned.
    pub fn stuck_time(&self) -> Duration {
        *self.stuck_time.lock()
    }

    /// Changes names. Only two restarts of the server in a row can have a change carried out twice, and the second
    /// time it gives `repeated`.
    async fn change_names(self: &Arc<Self>, request: Request, repeated: Status) {
        let sessions = self.session_count().await;
        let status = self.call(|| request.clone()).await.status;
        assert!(
            status == Status::Ok || status == repeated && self.session_count().await > sessions + 1,
            "{status:?}"
        );
    }

    pub async fn make_directory(self: &Arc<Self>, path: &str) {
        let (directory, name) = in_directory_of(path);
        self.change_names(directory.then(making(name, CreateType::Directory)), Status::Exist).await;
    }

    pub async fn make_symlink(self: &Arc<Self>, path: &str, target: &str) {
        let (directory, name) = in_directory_of(path);
        self.change_names(directory.then(making(name, CreateType::Symlink(bytes(target)))), Status::Exist)
            .await;
    }

    pub async fn remove(self: &Arc<Self>, path: &str) {
        let (directory, name) = in_directory_of(path);
        self.change_names(directory.then(RemoveArgs(bytes(name))), Status::NoEnt).await;
    }

    pub async fn rename(self: &Arc<Self>, old: &str, new: &str) {
        let ((from, old_name), (to, new_name)) = (in_directory_of(old), in_directory_of(new));
        let rename = RenameArgs { old_name: bytes(old_name), new_name: bytes(new_name) };
        self.change_names(from.then(SaveFhArgs).then_all(&to).then(rename), Status::NoEnt).await;
    }
}

impl File {
    fn new(machine: Arc<Machine>, handle: FileHandle) -> Self {
        Self {
            machine,
            handle,
            path: Default::default(),
            opens: Default::default(),
            lock: Default::default(),
            layouts: Default::default(),
            negotiating: Default::default(),
            pages: Default::default(),
        }
    }

    /// Sends an operation on the file. `arguments` gets an open's stateid, which a restart of the server changes.
    async fn call<O: Operation>(&self, arguments: impl Fn(StateId) -> O) -> Result<O::Ok, Status> {
        let request = || Request::at(&self.handle).then(arguments(self.stateid()));
        self.machine.call(request).await.after_handle()?.take::<O>()
    }

    /// Does what `call` does, but leaves DELAY to the caller.
    async fn call_once<O: Operation>(&self, arguments: impl Fn(StateId) -> O) -> Result<O::Ok, Status> {
        let request = || Request::at(&self.handle).then(arguments(self.stateid()));
        self.machine.call_once(request).await.after_handle()?.take::<O>()
    }

    /// The `change` attribute and the size.
    pub async fn stat(&self) -> (u64, u64) {
        let mask = Bitmap::of(&[Attribute::Change, Attribute::Size]);
        let mut values = Decoder::new(self.call(|_| GetAttrArgs(mask)).await.unwrap().0.values);
        (values.get().unwrap(), values.get().unwrap())
    }

    pub async fn truncate(&self, size: u64) {
        let attributes = || attribute(Attribute::Size, size);
        self.call(|stateid| SetAttrArgs { stateid, attributes: attributes() }).await.unwrap();
    }

    pub async fn punch(&self, offset: u64, length: u64) {
        self.call(|stateid| DeallocateArgs { stateid, offset, length }).await.unwrap();
    }

    pub async fn allocate(&self, offset: u64, length: u64) {
        self.call(|stateid| AllocateArgs { stateid, offset, length }).await.unwrap();
    }

    async fn transfer<O: Operation>(&self, source: &Self, arguments: impl Fn(CloneArgs) -> O) {
        let request = || {
            let (source_stateid, target_stateid) = (source.stateid(), self.stateid());
            let whole =
                CloneArgs { source_stateid, target_stateid, source_offset: 0, target_offset: 0, count: 0 };
            Request::at(&source.handle)
                .then(SaveFhArgs)
                .then(PutFhArgs(self.handle.clone()))
                .then(arguments(whole))
        };
        assert_eq!(self.machine.call(request).await.status, Status::Ok);
    }

    pub async fn clone_whole(&self, source: &Self) {
        self.transfer(source, |whole| whole).await;
    }

    pub async fn copy(&self, target_offset: u64, source: &Self, source_offset: u64, count: u64) {
        let copy = |whole| CopyArgs {
            range: CloneArgs { source_offset, target_offset, count, ..whole },
            requirements: CopyRequirements { consecutive: true, synchronous: true },
            source_servers: Default::default(),
        };
        self.transfer(source, copy).await;
    }

    pub fn is_locked(&self) -> bool {
        self.lock.lock().is_some()
    }

    pub async fn try_lock(&self) -> Result<(), Status> {
        let stateid = self.call(|stateid| locking(stateid, false)).await?.0;
        *self.lock.lock() = Some(stateid);
        Ok(())
    }

    /// Flushes once, and then unlocks the file.
    pub async fn unlock(&self) {
        self.flush().await.expect("the flush succeeds");
        self.release_lock().await;
    }

    async fn release_lock(&self) {
        if self.is_locked() {
            self.call(|_| unlocking(self.lock.lock().unwrap(), 0, LENGTH_ALL)).await.unwrap();
            self.lock.lock().take();
        }
    }
}
