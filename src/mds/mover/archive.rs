//! Putting objects into buckets, and deleting their keys again.
//!
//! An upload's key is listed for erasure before it begins, and struck off by the commit that makes it the object's
//! copy. So a crash or a write in between leaves nothing behind. No key is ever used twice, or a late erasure could
//! hit a later upload.

use std::time::Duration;

use fanfs_control::{Location, RemoteCopy, RemoteFault, RemoteTask};
use fanfs_layout::{DataHandle, Epoch, ObjectId, Rights, Tier};
use fanfs_xdr::xdr_struct;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::remotes::Runner;
use super::{Chore, OBJECTS_PER_TURN, REST_MAX, REST_PER_WORK, Rank};
use crate::MetadataServer;
use crate::core::Core;
use crate::data::{Object, Remote, Site};
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};

const ERASURE_INTERVAL: Duration = Duration::from_secs(1);
/// A PUT may land after its sender has given it up, so the key of a failed upload is erased again after this long.
const LATE_PUT: Duration = Duration::from_secs(60);
const ERRANDS_AT_ONCE: usize = 16;

xdr_struct! {
    struct Erasure {
        bucket: Tier,
        object: ObjectId,
        epoch: Epoch,
        /// For an upload: the epoch that it gave the object.
        successor: Option<Epoch>,
    }
}

fn erasure_key(object: ObjectId, epoch: Epoch) -> Key {
    Table::Erasure.key().number(object.0).number(epoch.0)
}

pub(super) struct Upload {
    object: Object,
    bucket: Tier,
    epoch: Epoch,
    source: DataHandle,
}

impl Upload {
    fn site(&self) -> Site {
        Site::Bucket { name: self.bucket.clone(), epoch: self.epoch }
    }
}

impl Tables {
    pub fn queue_erasure(&mut self, bucket: Tier, object: ObjectId, epoch: Epoch) {
        self.put(&erasure_key(object, epoch), &Erasure { bucket, object, epoch, successor: None });
    }

    /// For a restored store, whose keys may since have become the only copies. An object whose upload was under way
    /// gets the epoch of its key back, by which `fsck` finds that. Says whether there may be more.
    pub fn call_off_erasures(&mut self) -> Result<bool, FsError> {
        let page: Vec<Erasure> = self.scan(&Table::Erasure.key(), &Table::Erasure.key(), OBJECTS_PER_TURN)?;
        for Erasure { object, epoch, successor, .. } in &page {
            if let Some(old) =
                self.object(*object)?.filter(|it| it.is_sealed() && Some(it.epoch) == *successor)
            {
                self.replace_object(*object, Some(&old), Some(&Object { epoch: *epoch, ..old.clone() }))?;
            }
            self.delete(&erasure_key(*object, *epoch));
            self.keep();
        }
        Ok(!page.is_empty())
    }
}

impl Core {
    /// The key takes the object's epoch, so that a backup from before the upload can still find it.
    pub(super) fn begin_upload(&mut self, mut object: Object, bucket: Tier) -> Result<Upload, FsError> {
        let drive = self.least_busy(self.serving_copies(&object), None).ok_or(FsError::Wait)?;
        let epoch = std::mem::replace(&mut object.epoch, self.cluster.next_epoch());
        self.put_object(&mut object)?;
        let erasure =
            Erasure { bucket: bucket.clone(), object: object.id, epoch, successor: Some(object.epoch) };
        self.tables.put(&erasure_key(object.id, epoch), &erasure);
        self.mover.remotes.uploading.insert(object.id, epoch);
        let source = object.handle(drive, self.cluster.epoch(), Rights::empty());
        Ok(Upload { object, bucket, epoch, source })
    }

    fn may_erase(&self, &Erasure { ref bucket, object, epoch, .. }: &Erasure) -> bool {
        let remotes = &self.mover.remotes;
        remotes.uploading.get(&object) != Some(&epoch)
            && remotes.erased_once.get(&(object, epoch)).is_none_or(|&again| self.now >= again)
            && self.takes_uploads(bucket)
    }

    /// `earlier` is the object as the key has it.
    fn adopt_key(&mut self, earlier: &Object, bucket: &Tier, epoch: Epoch) -> Result<(), FsError> {
        let mut object = self.unchanged(earlier)?;
        self.forget_remote(&mut object);
        object.remote = Some(Remote::at(Site::Bucket { name: bucket.clone(), epoch }));
        object.epoch = if object.epoch == epoch { self.cluster.next_epoch() } else { object.epoch };
        self.tables.delete(&erasure_key(object.id, epoch));
        self.mover.wake();
        self.put_object(&mut object).map(drop)
    }
}

impl MetadataServer {
    pub(super) async fn upload(&self, upload: Upload) -> Result<(), FsError> {
        let (Upload { object, source, .. }, site) = (&upload, upload.site());
        let sent = async {
            let location = self.lock().mover.remotes.locate(&site, object.id).ok_or(FsError::Wait)?;
            self.pay(object.id, &[source.drive], object.allocated_bytes).await?;
            let to = RemoteCopy::at(location.clone(), object.length);
            let errand = RemoteTask::Upload { source: self.position(*source, source.range().start), to };
            if let Err(fault) = self.send_remote(&site, Runner::Holder(*source), &errand).await? {
                let core = &mut *self.lock();
                core.mover.remotes.note_away(&site, &fault.to_string(), core.now);
                return Err(FsError::Wait);
            }
            Ok(location)
        };
        let sent = sent.await;
        let end = |core: &mut Core| {
            core.mover.remotes.uploading.remove(&object.id);
            // After a reload, the bucket's name may lead elsewhere.
            if Some(sent?) != core.mover.remotes.locate(&site, object.id) {
                return Err(FsError::Wait);
            }
            core.adopt_key(object, &upload.bucket, upload.epoch)
        };
        self.transact(end).0.inspect(|()| self.metrics.moved_bytes.inc_by(object.length))
    }

    /// A restored store does not know what was archived after its backup. Gives how many lost objects were found.
    pub(crate) async fn find_archived(&self) -> Result<u64, FsError> {
        let (mut after, mut found) = (Chore { rank: Rank::Lost, object: ObjectId::default() }, 0);
        let buckets: Vec<_> = self.lock().mover.remotes.buckets.keys().cloned().collect();
        while let page = self.in_turn(|core| core.tables.chores(Some(after), ERRANDS_AT_ONCE)).await?
            && let Some(&last) = page.last()
        {
            let searches =
                page.iter().flat_map(|chore| buckets.iter().map(|it| self.search(chore.object, it)));
            found += try_join_all(searches).await?.into_iter().map(u64::from).sum::<u64>();
            after = last;
        }
        Ok(found)
    }

    async fn search(&self, id: ObjectId, bucket: &Tier) -> Result<bool, FsError> {
        let Some(object) = self.transact(|core| core.tables.object(id)).0?.filter(Object::is_sealed) else {
            return Ok(false);
        };
        let site = Site::Bucket { name: bucket.clone(), epoch: object.epoch };
        let location = self.lock().mover.remotes.locate(&site, id).ok_or(FsError::Wait)?;
        let check = RemoteTask::Check(RemoteCopy::at(location, object.length));
        match self.send_remote(&site, Runner::Any(id), &check).await? {
            Ok(()) => {}
            Err(RemoteFault::Bad { .. }) => return Ok(false),
            Err(_) => return Err(FsError::Wait),
        }
        Ok(self.durably(|core| core.adopt_key(&object, bucket, object.epoch)).await.is_ok())
    }

    async fn erase(&self, Erasure { bucket, object, epoch, successor }: Erasure) -> Result<(), FsError> {
        let site = Site::Bucket { name: bucket.clone(), epoch };
        let location = self.lock().mover.remotes.locate(&site, object);
        let Some(Location::Archived { bucket: url, key }) = location else { return Err(FsError::Wait) };
        let erased =
            self.send_remote(&site, Runner::Any(object), &RemoteTask::Erase { bucket: url, key }).await?;
        erased.map_err(|_| FsError::Wait)?;
        self.transact(|core| {
            let erased_once = &mut core.mover.remotes.erased_once;
            if successor.is_some() {
                erased_once.insert((object, epoch), core.now + LATE_PUT);
                // Without the successor, since a restore must no longer look for this key.
                core.tables.queue_erasure(bucket, object, epoch);
            } else {
                erased_once.remove(&(object, epoch));
                core.tables.delete(&erasure_key(object, epoch));
            }
            Ok(())
        })
        .0
    }

    /// Runs for as long as the server does.
    pub(super) async fn erase_keys(&self) {
        let mut rest = ERASURE_INTERVAL;
        loop {
            sleep(rest).await;
            let (mut from, mut spent) = (Some(Table::Erasure.key()), Duration::ZERO);
            while let Some(first) = from.take() {
                let began = tokio::time::Instant::now();
                // Durably: a key must not go for a deletion that a crash could still undo.
                let page = self.in_turn(|core| {
                    let mut page: Vec<Erasure> =
                        core.tables.scan(&Table::Erasure.key(), &first, OBJECTS_PER_TURN)?;
                    from = page.last().map(|last| erasure_key(last.object, last.epoch.next()));
                    page.retain(|erasure| core.may_erase(erasure));
                    Ok(page)
                });
                match page.await.unwrap_or_default() {
                    page if page.is_empty() => spent += began.elapsed(),
                    page => {
                        let erasures = stream::iter(page).map(|erasure| self.erase(erasure));
                        erasures.buffer_unordered(ERRANDS_AT_ONCE).count().await;
                    }
                }
            }
            rest = (spent * REST_PER_WORK).clamp(ERASURE_INTERVAL, REST_MAX);
        }
    }
}
