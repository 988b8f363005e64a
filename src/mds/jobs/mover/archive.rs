//! Putting objects into buckets, and finding them there after a restore.
//!
//! An upload's key is listed for erasure before it begins, and struck off by the commit that makes it the object's
//! copy. So a crash or a write in between leaves nothing behind. No key is ever used twice, or a late erasure could
//! hit a later upload.

use std::sync::Arc;

use fanfs_control::{RemoteCopy, RemoteFault, RemoteTask};
use fanfs_layout::{DataHandle, Epoch, ObjectId, Rights, Tier};
use futures_util::future::try_join_all;

use super::Mover;
use super::fill::unchanged;
use super::remotes::Runner;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::{serving_replicas, work_items};
use crate::schema::{ERASURES, Erasure, Object, Priority, Remote, Site, WorkItem};

const SEARCHES_AT_ONCE: usize = 16;

pub(super) struct Upload {
    object: Arc<Object>,
    bucket: Tier,
    epoch: Epoch,
    source: DataHandle,
}

impl Upload {
    fn site(&self) -> Site {
        Site::Bucket { name: self.bucket.clone(), epoch: self.epoch }
    }
}

/// Makes a key the remote copy of its object. `earlier` is the object as the key has it.
fn adopt_key(tx: &mut Tx, earlier: &Object, bucket: &Tier, epoch: Epoch) -> Result<(), FsError> {
    let id = unchanged(tx, earlier)?.id;
    tx.objects().forget_remote(id)?;
    tx.objects().update(id, |it| {
        it.object.remote = Some(Remote::at(Site::Bucket { name: bucket.clone(), epoch }));
        if it.object.epoch == epoch {
            it.note_changed();
        }
    })?;
    tx.delete(&ERASURES.at((id, epoch)));
    let claims = tx.fs().objects().claims();
    tx.on_commit(|| claims.wake_mover());
    Ok(())
}

impl Mover {
    pub(super) fn is_uploading(&self, object: ObjectId) -> bool {
        self.uploads.lock().contains_key(&object)
    }

    /// Records an upload, which [`Self::upload`] must follow. The key takes the object's epoch, so that a backup from
    /// before the upload can still find it.
    pub(super) fn begin_upload<'a>(
        &'a self,
        tx: &mut Tx<'_, 'a>,
        object: &Object,
        bucket: Tier,
    ) -> Result<Upload, FsError> {
        let (id, epoch, cluster) = (object.id, object.epoch, tx.cluster());
        let drive =
            self.least_busy(&cluster, serving_replicas(object, &cluster), None).ok_or(FsError::Wait)?;
        tx.objects().update(id, |it| it.note_changed())?;
        let object = tx.object(id)?;
        let erasure = Erasure { bucket: bucket.clone(), object: id, epoch, successor: Some(object.epoch) };
        tx.put(&ERASURES.at((id, epoch)), &erasure);
        // This runs under the object's lock, so whoever reads the erasure also learns of the upload.
        tx.on_commit(move || {
            self.uploads.lock().insert(id, epoch);
        });
        let source = object.handle(drive, tx.db().epochs().current(), Rights::empty());
        Ok(Upload { object, bucket, epoch, source })
    }

    pub(super) async fn upload(&self, upload: Upload) -> Result<(), FsError> {
        let outcome = self.send_and_adopt(&upload).await;
        // The key may be erased from here on, so its adoption must have committed or failed by now.
        self.uploads.lock().remove(&upload.object.id);
        outcome?;
        self.metrics.moved_bytes.inc_by(upload.object.length);
        Ok(())
    }

    async fn send_and_adopt(&self, upload: &Upload) -> Result<(), FsError> {
        let (Upload { object, source, .. }, site) = (upload, upload.site());
        let location = self.remotes().locate(&site, object.id).ok_or(FsError::Wait)?;
        self.pay(object.id, &[source.drive], object.allocated_bytes).await?;
        let to = RemoteCopy::at(location.clone(), object.length);
        let task = RemoteTask::Upload { source: self.io.position(*source, source.range().start), to };
        if let Err(fault) = self.send_remote(&site, Runner::Holder(*source), &task).await? {
            self.remotes().note_away(&site, &fault.to_string(), self.now());
            return Err(FsError::Wait);
        }
        self.fs
            .attempt(|tx| {
                // After a reload, the bucket's name may lead elsewhere.
                if self.remotes().locate(&site, object.id).as_ref() != Some(&location) {
                    return Err(FsError::Wait);
                }
                adopt_key(tx, object, &upload.bucket, upload.epoch)
            })
            .await
    }

    /// Looks for lost objects in the buckets, and gives how many were found. A restored store does not know what was
    /// archived after its backup.
    pub async fn find_archived(&self) -> Result<u64, FsError> {
        let (mut after, mut found) = (WorkItem { priority: Priority::Lost, object: ObjectId::default() }, 0);
        let buckets: Vec<_> = self.remotes().buckets().keys().cloned().collect();
        while let page = self.fs.commit(|tx| work_items(tx, Some(after), SEARCHES_AT_ONCE)).await?
            && let Some(&last) = page.last()
        {
            let mut searches = Vec::new();
            for item in &page {
                searches.extend(buckets.iter().map(|bucket| self.search(item.object, bucket)));
            }
            found += try_join_all(searches).await?.into_iter().map(u64::from).sum::<u64>();
            after = last;
        }
        Ok(found)
    }

    async fn search(&self, id: ObjectId, bucket: &Tier) -> Result<bool, FsError> {
        let Some(object) = self.fs.attempt(|tx| tx.find_object(id)).await?.filter(|it| it.is_sealed()) else {
            return Ok(false);
        };
        let site = Site::Bucket { name: bucket.clone(), epoch: object.epoch };
        let location = self.remotes().locate(&site, id).ok_or(FsError::Wait)?;
        let check = RemoteTask::Check(RemoteCopy::at(location, object.length));
        match self.send_remote(&site, Runner::Any(id), &check).await? {
            Ok(()) => {}
            Err(RemoteFault::Bad { .. }) => return Ok(false),
            Err(_) => return Err(FsError::Wait),
        }
        Ok(self.fs.commit(|tx| adopt_key(tx, &object, bucket, object.epoch)).await.is_ok())
    }
}
