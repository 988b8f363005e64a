//! Finding imported directories back that have been away, and the files that have been put back into them.

use std::time::Duration;

use fanfs_control::{Location, RemoteCopy, RemoteFault, RemoteOutcome, RemoteTask};
use fanfs_layout::ObjectId;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::mounts::mount_evidence;
use super::passes::work_page;
use super::reach::has_imports;
use super::{Mover, REST_PER_WORK};
use crate::error::{FsError, quoted};
use crate::fs::Tx;
use crate::io::Verification;
use crate::objects::{Mount, Outage, imported_directory, index_older_dependents, source_usage};
use crate::schema::{OBJECTS, Object, Priority, Site, WorkItem};
use crate::txn::Txn;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A mount that hangs must not hold up the probes of others for long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// An outage is forgotten once nothing has needed the source there for this long.
const OUTAGE_KEPT: Duration = Duration::from_mins(10);
const RECHECK_REST_MIN: Duration = Duration::from_secs(5);
const RECHECK_REST_MAX: Duration = Duration::from_mins(5);

/// Gives those of the next page of lost objects that an imported directory has held, and where the page ends.
fn lost_in_directories(txn: &mut Txn, after: WorkItem) -> Result<(Vec<Object>, Option<WorkItem>), FsError> {
    let (items, mut objects) = (work_page(txn, Some(after))?, Vec::new());
    let is_of_directory =
        |it: &Object| it.remote.as_ref().is_some_and(|it| imported_directory(&it.site).is_some());
    for item in &items {
        objects.extend(txn.peek(&OBJECTS.at(item.object))?.filter(is_of_directory));
    }
    Ok((objects, items.last().copied()))
}

fn index_dependents_page(tx: &mut Tx) -> Result<bool, FsError> {
    let has_imports = has_imports(tx)?;
    index_older_dependents(tx, has_imports)
}

impl Mover {
    /// Runs for as long as the server does. A step that fails has logged why, and is tried again.
    pub(super) async fn watch_sources(&self) {
        while self.index_dependents().await.is_err() {
            sleep(RECHECK_REST_MIN).await;
        }
        tokio::join!(biased; self.probe_outages(), self.recheck_lost_originals());
    }

    /// Returns once the index of dependents is complete.
    pub async fn index_dependents(&self) -> Result<(), FsError> {
        while self.fs.commit(index_dependents_page).await? {}
        Ok(())
    }

    async fn probe_outages(&self) {
        loop {
            sleep(PROBE_INTERVAL).await;
            let outages = self.remotes().outages().clone();
            join_all(outages.into_iter().map(|(mount, outage)| self.probe(mount, outage))).await;
        }
    }

    /// Ends an outage if the node has the directory again, or if that no longer matters.
    async fn probe(
        &self,
        mount: Mount,
        Outage { link, original, met_at, .. }: Outage,
    ) -> Result<(), FsError> {
        let is_needed = self.fs.attempt(|tx| source_usage(tx, &original.source)).await?.is_some();
        if !is_needed {
            self.end_outage(&mount);
            return Ok(());
        } else if link.connection().is_closed() || self.now() >= met_at + OUTAGE_KEPT {
            self.remotes().end_outage(&mount);
            return Ok(());
        }
        let mount_evidence = self.fs.attempt(|tx| mount_evidence(tx, &original)).await?;
        let check = RemoteTask::Check(RemoteCopy {
            location: Location::Imported(original),
            length: 0,
            mount_evidence,
        });
        let outcome = timeout(PROBE_TIMEOUT, link.call(&check)).await;
        // A file that is found missing shows just as well that its directory is there.
        let is_back =
            matches!(outcome, Ok(Ok(RemoteOutcome::Done | RemoteOutcome::Remote(RemoteFault::Bad { .. }))));
        if is_back && self.end_outage(&mount) {
            let (root, node) = mount;
            info!(node = ?self.fs.cluster().view().node_name(node), "a data server has the source {} again", quoted(&root));
        }
        Ok(())
    }

    /// Forgets an outage and the trouble with its source, and says whether there was one.
    fn end_outage(&self, mount: &Mount) -> bool {
        let mut remotes = self.remotes();
        let Some(outage) = remotes.end_outage(mount) else { return false };
        remotes.note_answered(&Site::Source(outage.original));
        self.wake();
        true
    }

    /// Looks for lost files again and again. One may be put back, and release 0.1 took the files of a NAS that was not mounted for lost.
    async fn recheck_lost_originals(&self) {
        let mut rest = RECHECK_REST_MIN;
        loop {
            sleep(rest).await;
            let began = Instant::now();
            rest = match self.recheck_once().await {
                Ok(true) => (rest * 2).max(began.elapsed() * REST_PER_WORK).min(RECHECK_REST_MAX),
                Ok(false) | Err(_) => RECHECK_REST_MIN,
            };
        }
    }

    /// Says whether there are lost originals, and all of them were found bad again.
    async fn recheck_once(&self) -> Result<bool, FsError> {
        let mut after = Some(WorkItem { priority: Priority::Lost, object: ObjectId::default() });
        let (mut has_any, mut are_bad) = (false, true);
        while let Some(last) = after {
            let (objects, next) = self.fs.commit(|tx| lost_in_directories(tx, last)).await?;
            let verifications = join_all(objects.iter().map(|object| self.check_remote(object))).await;
            has_any |= !verifications.is_empty();
            are_bad &= verifications.iter().all(|it| *it == Ok(Verification::Bad));
            // Their source is away, and there is no use in asking for each of its files in quick succession.
            if verifications.contains(&Err(FsError::Wait)) {
                sleep(PROBE_INTERVAL).await;
            }
            after = next;
        }
        Ok(has_any && are_bad)
    }
}
