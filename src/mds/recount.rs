//! Correcting the space that release 0.1.0 stored, which included the blocks that XFS had set aside by itself.
//!
//! It runs once for a store, in the background, and a restart resumes it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Buf;
use fanfs_control::{DriveReply, Link, ObjectState, Probe, Trim};
use fanfs_layout::{DriveId, FileId, ObjectId};
use fanfs_xdr::{List, xdr_union};
use tokio::time::{Instant, sleep, timeout};

use super::MetadataServer;
use super::core::Core;
use super::data::{Object, object_key};
use super::error::FsError;
use super::namespace::{Inode, inode_key};
use super::tables::{Key, Table, Tables};

const ROWS_PER_TURN: usize = 256;
/// XFS sets nothing aside for a smaller file.
const ASKED_BYTES_MIN: u64 = 64 << 10;
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);

xdr_union! {
    /// How far the correction has come.
    #[derive(Copy)]
    enum Recount {
        /// `needs_files` once an object has changed whose files are not known, because it is or was shared.
        Objects { after: ObjectId, needs_files: bool } = 0,
        Files { after: FileId } = 1,
        Done = 2,
    }
}

/// A page of objects, and for each drive what to ask it about them.
struct Page {
    objects: Vec<Object>,
    /// Where the page ends, unless it is the last.
    end: Option<ObjectId>,
    questions: BTreeMap<DriveId, (Link, Trim)>,
}

/// The id that the key of an object or inode ends in. A damaged record is passed over by it, and left to `fsck`.
fn id_in(key: &Key) -> u64 {
    (&key[1..]).get_u64()
}

impl Tables {
    fn recount_stage(&mut self) -> Result<Recount, FsError> {
        let start = Recount::Objects { after: ObjectId::default(), needs_files: false };
        Ok(self.get(&Table::Recount.key())?.unwrap_or(start))
    }

    /// Whether a file may still count more than its objects do.
    pub fn is_recounting_files(&mut self) -> Result<bool, FsError> {
        Ok(matches!(
            self.recount_stage()?,
            Recount::Objects { needs_files: true, .. } | Recount::Files { .. }
        ))
    }
}

impl Core {
    /// It waits for a drive that is away, until that is given up. An object that is not sealed is counted when it is.
    fn plan_recount(&mut self, after: ObjectId) -> Result<Page, FsError> {
        let rows = self.tables.scan_each(&Table::Object.key(), &object_key(after.next()), ROWS_PER_TURN)?;
        let end = rows.get(ROWS_PER_TURN - 1).map(|(key, _)| ObjectId(id_in(key)));
        let objects: Vec<Object> = rows.into_iter().filter_map(|(_, object)| object.ok()).collect();
        let mut questions = BTreeMap::new();
        for object in objects.iter().filter(|it| it.is_sealed() && it.allocated_bytes > ASKED_BYTES_MIN) {
            let durable = object.durable_drives();
            let mut asked = self.serving_copies(object);
            asked.retain(|drive| durable.contains(drive));
            if asked.is_empty() && durable.iter().any(|&drive| self.cluster.counts(drive)) {
                return Err(FsError::Wait);
            }
            for drive in asked {
                let question =
                    (self.cluster.link_to(drive, self.now)?, Trim(Probe { drive, objects: List::default() }));
                let (_, Trim(probe)) = questions.entry(drive).or_insert(question);
                probe.objects.0.push(object.target(drive));
            }
        }
        Ok(Page { objects, end, questions })
    }

    /// Says whether that leaves files which count more than their objects.
    fn recount_object(&mut self, asked: &Object, found_bytes: Option<u64>) -> Result<bool, FsError> {
        let Some(mut object) = self.tables.object(asked.id)?.filter(Object::is_sealed) else {
            return Ok(false);
        };
        let found_bytes = found_bytes.filter(|_| object.is_unchanged_since(asked)).unwrap_or(u64::MAX);
        let bytes = Object::counted_bytes(object.allocated_bytes.min(found_bytes), object.length);
        if bytes == object.allocated_bytes {
            return Ok(false);
        }
        object.allocated_bytes = bytes;
        if object.references == 1
            && let Some(mut inode) = self.surviving(object.home.file)?
            && self.tables.segment(&inode, object.home.segment)?.is_some_and(|it| it.object.id == object.id)
        {
            self.put_owned(&mut inode, &mut object)?;
            self.tables.put_inode(&inode);
            return Ok(false);
        }
        self.put_object(&mut object).map(|_| true)
    }

    fn recount_files(&mut self, after: FileId) -> Result<Recount, FsError> {
        let from = inode_key(FileId(after.0 + 1));
        let (mut next, mut rows) = (Recount::Done, 0);
        for (key, inode) in self.tables.scan_each::<Inode>(&Table::Inode.key(), &from, ROWS_PER_TURN)? {
            next = Recount::Files { after: FileId(id_in(&key)) };
            let Ok(mut inode) = inode else { continue };
            let Ok(segments) = self.tables.segments(&inode) else { continue };
            let bytes = segments.iter().map(|segment| segment.object.allocated_bytes).sum();
            if std::mem::replace(&mut inode.file_mut()?.allocated_bytes, bytes) != bytes {
                self.tables.put_inode(&inode);
            }
            rows += segments.len();
            if rows >= ROWS_PER_TURN {
                break;
            }
        }
        Ok(next)
    }
}

impl MetadataServer {
    async fn recount_objects(&self, after: ObjectId, needs_files: bool) -> Result<(), FsError> {
        let Page { objects, end, questions } = self.eventually(|core| core.plan_recount(after)).await?;
        let mut found = BTreeMap::<ObjectId, u64>::new();
        for (link, trim) in questions.values() {
            let Ok(Ok(DriveReply::Objects(states))) = timeout(ANSWER_PATIENCE, link.call(trim)).await else {
                return Err(FsError::Wait);
            };
            for (target, state) in trim.0.objects.iter().zip(states.iter()) {
                if let ObjectState::Present(contents) = state {
                    // A copy that the mover has made can have holes where the original has zeros.
                    let bytes = found.entry(target.object).or_default();
                    *bytes = contents.allocated_bytes.max(*bytes);
                }
            }
        }
        self.in_turn(|core| {
            let mut needs_files = needs_files;
            for object in &objects {
                core.despite_damage(|core| {
                    needs_files |= core.recount_object(object, found.get(&object.id).copied())?;
                    Ok(())
                })?;
            }
            let next = match end {
                Some(after) => Recount::Objects { after, needs_files },
                None if needs_files => Recount::Files { after: FileId(0) },
                None => Recount::Done,
            };
            core.tables.put(&Table::Recount.key(), &next);
            Ok(())
        })
        .await
    }

    /// Makes one step, and says whether all are made.
    async fn recount_step(&self) -> Result<bool, FsError> {
        match self.transact(|core| core.tables.recount_stage()).0? {
            Recount::Objects { after, needs_files } => self.recount_objects(after, needs_files).await?,
            Recount::Files { after } => {
                let step = |core: &mut Core| {
                    let next = core.recount_files(after)?;
                    core.tables.put(&Table::Recount.key(), &next);
                    Ok(())
                };
                self.in_turn(step).await?;
            }
            Recount::Done => return Ok(true),
        }
        Ok(false)
    }

    /// Returns when the figures are right. It rests for as long as it works, which leaves the drives to clients.
    pub(super) async fn recount_space(&self) {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            let began = Instant::now();
            match self.recount_step().await {
                Ok(true) => return,
                Ok(false) => {
                    pause = RETRY_PAUSE_MIN;
                    sleep(began.elapsed().min(RETRY_PAUSE_MIN)).await;
                }
                // The store has logged why, or the drive's node will.
                Err(_) => {
                    sleep(pause).await;
                    pause = RETRY_PAUSE_MAX.min(pause * 2);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::*;

    const MIB: u64 = 1 << 20;

    /// Makes every object count `extra_bytes` more, in a store that has not been corrected.
    fn inflate(core: &mut Core, extra_bytes: u64) -> Result<(), FsError> {
        for mut object in core.tables.objects_after(ObjectId::default(), usize::MAX)? {
            object.allocated_bytes += extra_bytes;
            core.put_object(&mut object)?;
        }
        let mut stage = Recount::Files { after: FileId(0) };
        while let Recount::Files { after } = stage {
            stage = core.recount_files(after)?;
        }
        core.tables.delete(&Table::Recount.key());
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn stored_figures_are_corrected_for_sparse_and_shared_files_too() {
        let (mut cluster, client) = (Cluster::start().await, Client::mount("a").await);
        client.mkdir(&client.root().await, "shared").await.unwrap();
        client.put("/shared/f", &[1; 5000]).await.unwrap();
        let sparse = client.create("sparse").await;
        client.write(&sparse, MIB + MIB / 2, &[1; 3000]).await.unwrap();
        client.close(&sparse).await.unwrap();
        for index in 0..ROWS_PER_TURN {
            client.put(&format!("/{index}"), b"x").await.unwrap();
        }
        cluster.snapshot(taking("/shared", "s")).await.unwrap();
        sleep(LEASE).await;
        let figures = async |cluster: &Cluster| {
            [cluster.du("/").await.0, cluster.du("/shared").await.0, cluster.du("/shared/.snapshot").await.0]
        };
        let right = [8000 + ROWS_PER_TURN as u64, 5000, 5000];
        assert_eq!(figures(&cluster).await, right);

        cluster.server().transact(|core| inflate(core, MIB)).0.unwrap();
        assert_eq!(figures(&cluster).await[1..], [5000 + MIB; 2]);
        cluster.data.set_silent(true);
        cluster.restart().await;
        sleep(5 * SECOND).await;
        cluster.data.set_silent(false);
        sleep(LEASE).await;
        assert_eq!(figures(&cluster).await, right);
        assert_eq!(cluster.fsck().await, Vec::<String>::new());
    }
}
