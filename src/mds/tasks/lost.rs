//! Finding the names of the files that have lost segments. Inodes do not know theirs, so that takes a walk.

use std::time::Duration;

use fanfs_rt::rng::HashSet;
use tokio::time::{Instant, sleep};

use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::mover::Rank;
use crate::namespace::{Inode, Walk};
use crate::volume::ROOT;

const NAMES_MAX: usize = 1000;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Catches renames, which leave the count as it is.
const REFRESH_INTERVAL: Duration = Duration::from_mins(10);

/// As last looked up.
#[derive(Default)]
pub struct LostFiles {
    segment_count: u64,
    /// The paths of the first ones.
    pub names: Vec<String>,
}

impl MetadataServer {
    /// Gives the names a moment to catch up with a loss that was just found. `status` must answer even if the walk
    /// takes long.
    pub(crate) async fn await_lost_files(&self) {
        let are_named = |core: &mut Core| match core.tables.tally(Rank::Lost)?.objects {
            count if count == 0 || count == core.lost_files.segment_count => Ok(()),
            _ => Err(FsError::Wait),
        };
        let _ = self.persist(are_named).await;
    }

    /// Runs for as long as the server does. A step that fails has logged why.
    pub(crate) async fn name_lost_files(&self) {
        let mut named_at = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let count = self.transact(|core| core.tables.tally(Rank::Lost)).0.map_or(0, |lost| lost.objects);
            if count != self.lock().lost_files.segment_count || named_at.elapsed() > REFRESH_INTERVAL {
                let names =
                    if count > 0 { self.find_lost_files().await.unwrap_or_default() } else { Vec::new() };
                let core = &mut *self.lock();
                (core.lost_files, named_at) = (LostFiles { segment_count: count, names }, Instant::now());
                core.note_progress();
            }
        }
    }

    async fn find_lost_files(&self) -> Result<Vec<String>, FsError> {
        let (mut walk, mut names) = (Walk::below(ROOT).with_snapshots(), Vec::new());
        while names.len() < NAMES_MAX {
            let page = match self.in_turn(|core| walk.next_page(&mut core.tables)).await {
                Ok(Some(page)) => page,
                Ok(None) => break,
                // The walk has left the folder with the damaged record, which `status` names too.
                Err(FsError::Io) => continue,
                Err(error) => return Err(error),
            };
            let mut lost = HashSet::default();
            let mut look = |core: &mut Core, inode: &Inode| {
                let is_lost =
                    core.tables.segments(inode)?.iter().any(|it| it.object.rank == Some(Rank::Lost));
                lost.extend(is_lost.then_some(inode.id));
                Ok(())
            };
            self.visit_files(&Vec::from_iter(page.iter().map(|(_, inode)| inode.id)), &mut look).await?;
            let paths = page.iter().filter(|(_, inode)| lost.contains(&inode.id));
            names.extend(paths.map(|(path, _)| String::from_utf8_lossy(path).into_owned()));
        }
        names.truncate(NAMES_MAX);
        Ok(names)
    }
}
