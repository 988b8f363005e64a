//! Finding the names of the files that have lost segments. Inodes do not know theirs, so that takes a walk.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::mover::Rank;
use crate::mds::namespace::Walk;
use crate::mds::volume::ROOT;

const NAMES_MAX: usize = 1000;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Catches renames, which leave the count as it is.
const REFRESH_INTERVAL: Duration = Duration::from_mins(10);

/// For `status`, which must answer even if the walk takes long.
const PATIENCE: Duration = Duration::from_secs(2);

/// As last looked up.
#[derive(Default)]
pub struct LostFiles {
    segment_count: u64,
    /// The paths of the first ones.
    pub names: Vec<String>,
}

impl MetadataServer {
    fn lost_count(&self) -> u64 {
        self.transact(|core| core.tables.backlog()).0.map_or(0, |backlog| backlog.lost)
    }

    /// Gives the names a moment to catch up with a loss that was just found.
    pub(in crate::mds) async fn await_lost_files(&self) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let count = self.lost_count();
            if count == 0 || count == self.lock().lost_files.segment_count || Instant::now() > deadline {
                return;
            }
            sleep(CHECK_INTERVAL / 5).await;
        }
    }
    /// Runs for as long as the server does.
    pub(in crate::mds) async fn name_lost_files(&self) {
        let mut named_at = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let count = self.lost_count();
            if count != self.lock().lost_files.segment_count || named_at.elapsed() > REFRESH_INTERVAL {
                // If this fails it has logged why.
                let names =
                    if count > 0 { self.find_lost_files().await.unwrap_or_default() } else { Vec::new() };
                (self.lock().lost_files, named_at) =
                    (LostFiles { segment_count: count, names }, Instant::now());
            }
        }
    }

    async fn find_lost_files(&self) -> Result<Vec<String>, FsError> {
        let (mut walk, mut names) = (Walk::below(ROOT).with_snapshots(), Vec::new());
        let mut look = |core: &mut Core| {
            let Some(page) = walk.next_page(&mut core.tables)? else { return Ok(false) };
            for (path, inode) in page {
                if core.tables.segments(&inode)?.iter().any(|segment| segment.object.rank == Some(Rank::Lost))
                {
                    names.push(String::from_utf8_lossy(&path).into_owned());
                }
            }
            Ok(names.len() < NAMES_MAX)
        };
        while self.in_turn(&mut look).await? {}
        names.truncate(NAMES_MAX);
        Ok(names)
    }
}
