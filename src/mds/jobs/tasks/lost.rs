//! Finding the names of the files that have lost segments. An object does not know all its files, so that takes a walk.

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::FileId;
use tokio::time::{Instant, sleep};

use super::Tasks;
use super::visit::preload_files;
use crate::error::FsError;
use crate::namespace::{Walk, WalkedFile, shown_path};
use crate::objects::{segments, work_totals};
use crate::schema::{Priority, ROOT};
use crate::txn::{Retry, Txn};

const NAMES_MAX: usize = 1000;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How often the names are looked up although the count is as it was, which catches renames.
const REFRESH_INTERVAL: Duration = Duration::from_mins(10);

/// The lost files, as they were last looked up.
#[derive(Default)]
pub(super) struct LostFiles {
    segment_count: u64,
    /// The paths of the first ones.
    names: Vec<String>,
}

fn count_lost(txn: &mut Txn) -> Result<u64, FsError> {
    Ok(work_totals(txn, Priority::Lost)?.objects)
}

/// Gives the path of a file that has lost a segment, by the name under which a walk has found it in `directory`.
fn path_if_lost(txn: &mut Txn, directory: FileId, file: &WalkedFile) -> Result<Option<String>, FsError> {
    let Some(inode) = txn.find_inode(file.inode.id)? else { return Ok(None) };
    if segments(txn, &inode)?.iter().all(|it| it.object.priority != Some(Priority::Lost)) {
        return Ok(None);
    }
    let above = shown_path(txn, directory)?;
    Ok(Some(format!("{}/{}", above.trim_end_matches('/'), String::from_utf8_lossy(&file.name))))
}

impl Tasks {
    /// Keeps the names of the lost files up to date. A step that fails has logged why.
    pub async fn run(self: Arc<Self>) {
        let mut named_at = Instant::now();
        loop {
            sleep(CHECK_INTERVAL).await;
            let count = self.fs.attempt(|tx| count_lost(tx)).await.unwrap_or(0);
            if count != self.lost_files.lock().segment_count || named_at.elapsed() > REFRESH_INTERVAL {
                let names =
                    if count > 0 { self.find_lost_files().await.unwrap_or_default() } else { Vec::new() };
                *self.lost_files.lock() = LostFiles { segment_count: count, names };
                named_at = Instant::now();
                self.fs.db().note_progress();
            }
        }
    }

    /// Gives the paths of the first files that have lost segments, as they were last looked up.
    pub fn lost_files(&self) -> Vec<String> {
        self.lost_files.lock().names.clone()
    }

    /// Gives the names a moment to catch up with a loss that was just found. `status` must answer even if the walk
    /// takes long.
    pub async fn await_lost_files(&self) {
        let are_named = self.fs.run(Retry::Briefly, |tx| match count_lost(tx)? {
            count if count == 0 || count == self.lost_files.lock().segment_count => Ok(()),
            _ => Err(FsError::Wait),
        });
        let _ = are_named.await;
    }

    /// Passes over damaged records, which `status` names too.
    async fn find_lost_files(&self) -> Result<Vec<String>, FsError> {
        let (mut walk, mut names) = (Walk::below(ROOT).with_snapshots(), Vec::new());
        while names.len() < NAMES_MAX {
            let page = match self.fs.next_page(&mut walk).await {
                Ok(None) => break,
                Ok(Some(page)) => page,
                Err(FsError::Io) => continue,
                Err(error) => return Err(error),
            };
            let files = Vec::from_iter(page.files.iter().map(|file| file.inode.id));
            self.fs.attempt(|tx| preload_files(tx, &files)).await?;
            for file in &page.files {
                match self.fs.attempt(|tx| path_if_lost(tx, page.directory, file)).await {
                    Err(FsError::Io) => {}
                    path => names.extend(path?),
                }
            }
        }
        names.truncate(NAMES_MAX);
        Ok(names)
    }
}
