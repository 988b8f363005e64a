//! Opening and closing. Dirty pages keep their open alive, so CLOSE may follow `close` by half a minute.

use std::sync::Arc;

use fanfs_mds::harness::{BOTH, READ, attribute, creating, opening, owner};
use fanfs_xdr::nfs4::*;

use super::{File, Machine, Route, in_directory_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    InUse,
    /// The application has closed the file, whose pages are still to be written.
    Lingering,
    /// The CLOSE has been sent, and may have been carried out.
    Closing,
}

/// One open of a file. Each has an owner of its own, so that a CLOSE never meets another OPEN of its machine.
#[derive(Clone)]
pub struct Open {
    pub owner: StateOwner,
    pub access: ShareAccess,
    pub stateid: StateId,
    pub phase: Phase,
}

impl Machine {
    /// Opens a file, and makes it if need be.
    pub async fn open(self: &Arc<Self>, path: &str) -> Arc<File> {
        self.open_with(path, |name| creating(name, BOTH)).await
    }

    pub async fn open_to_read(self: &Arc<Self>, path: &str) -> Arc<File> {
        self.open_with(path, |name| opening(name, READ)).await
    }

    /// Opens a file and asks for its first segment's layout at once, as Linux does for a file that it has not cached.
    pub async fn open_to_write(self: &Arc<Self>, path: &str) -> Arc<File> {
        self.open(path).await.with_first_layout().await
    }

    /// Does what `open_to_write` does, with O_TRUNC.
    pub async fn open_emptied(self: &Arc<Self>, path: &str) -> Arc<File> {
        let create = || Some(CreateHow::Unchecked(attribute(Attribute::Size, 0u64)));
        self.open_with(path, |name| OpenArgs { create: create(), ..opening(name, BOTH) })
            .await
            .with_first_layout()
            .await
    }

    async fn open_with(self: &Arc<Self>, path: &str, arguments: impl Fn(&str) -> OpenArgs) -> Arc<File> {
        let (directory, name) = in_directory_of(path);
        let arguments = OpenArgs { owner: owner(&self.next_number().to_string()), ..arguments(name) };
        let mut results = self.call(|| directory.clone().then(arguments.clone()).then(GetFhArgs)).await;
        results.take::<PutRootFhArgs>().unwrap();
        for _ in 1..directory.count {
            results.take::<LookupArgs>().unwrap();
        }
        let stateid = results.take::<OpenArgs>().unwrap().stateid;
        let handle = results.take::<GetFhArgs>().unwrap().0;
        let new = || Arc::new(File::new(self.clone(), handle.clone()));
        let file = self.open_files.lock().entry(handle.clone()).or_insert_with(new).clone();
        *file.path.lock() = path.to_owned();
        file.opens.lock().push(Open {
            owner: arguments.owner,
            access: arguments.access,
            stateid,
            phase: Phase::InUse,
        });
        file
    }
}

impl File {
    async fn with_first_layout(self: Arc<Self>) -> Arc<Self> {
        if self.machine.route == Route::Layouts {
            // A failure does not fail the open.
            _ = self.segment_asked_for(0, LENGTH_ALL, true).await;
        }
        self
    }

    /// The stateid of the oldest open that is in use, among those that can write if any can.
    pub(super) fn stateid(&self) -> StateId {
        let opens = self.opens.lock();
        let best = opens.iter().min_by_key(|it| (it.phase == Phase::Closing, it.access != BOTH, it.phase));
        best.map_or(StateId::INVALID, |open| open.stateid)
    }

    pub(super) fn change_open(&self, owner: &StateOwner, change: impl FnOnce(&mut Open)) {
        self.opens.lock().iter_mut().find(|open| open.owner == *owner).map(change);
    }

    /// Closes the newest open, which must succeed.
    pub async fn close(self: &Arc<Self>) {
        self.try_close().await.expect("close succeeds");
    }

    pub async fn try_close(self: &Arc<Self>) -> Result<(), Status> {
        let in_use: Vec<_> =
            self.opens.lock().iter().filter(|it| it.phase == Phase::InUse).cloned().collect();
        let Open { owner, access, .. } = in_use.last().unwrap().clone();
        let flushed = if access == BOTH { self.flush().await } else { Ok(()) };
        if in_use.len() == 1 {
            self.release_lock().await;
        }
        self.change_open(&owner, |open| open.phase = Phase::Lingering);
        if access != BOTH || self.pages.is_clean() {
            self.send_close(owner).await;
        } else {
            let file = self.clone();
            fanfs_rt::task::spawn(async move {
                file.pages.until_clean().await;
                file.send_close(owner).await;
            });
        }
        flushed
    }

    async fn send_close(&self, owner: StateOwner) {
        if self.opens.lock().iter().all(|open| open.phase != Phase::InUse) && self.pages.is_clean() {
            self.return_layouts().await;
        }
        // Linux asks for the attributes between the return of the layout and the CLOSE.
        _ = self.call(|_| GetAttrArgs(Bitmap::of(&[Attribute::Change, Attribute::Size]))).await;
        self.change_open(&owner, |open| open.phase = Phase::Closing);
        let stateid = || self.opens.lock().iter().find(|open| open.owner == owner).unwrap().stateid;
        let closed = self.call(|_| CloseArgs { seqid: 0, stateid: stateid() }).await;
        // Stale if a restart lost the reply to the last close of a file without a name.
        assert!(matches!(closed, Ok(_) | Err(Status::Stale)), "{closed:?}");
        self.opens.lock().retain(|open| open.owner != owner);
        if self.opens.lock().is_empty() {
            self.machine.open_files.lock().remove(&self.handle);
        }
    }
}
