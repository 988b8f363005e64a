//! A server that starts on a blank store, which may stand where a lost one was.
//!
//! Mounted clients would be told that all their handles are stale, and would drop their opens and locks for good. So
//! they are left waiting until it is clear that the cluster is a new one.

use std::time::Duration;

use crate::fs::FileSystem;

/// The data servers of a lost store dial more often than this.
const DIAL_INTERVAL_MAX: Duration = Duration::from_secs(3);

/// Says whether the store has never held anything, and the only drives that have come belong to another.
pub fn replaces_a_lost_store(fs: &FileSystem) -> bool {
    fs.cluster().has_met_foreign_drives() && is_blank(fs)
}

/// Says whether the store replaces a lost one, or that one's drives have yet to have their chance to show it.
pub fn may_replace_a_lost_store(fs: &FileSystem) -> bool {
    let is_early = fs.db().now() < fs.cluster().began_at() + DIAL_INTERVAL_MAX;
    (is_early || fs.cluster().has_met_foreign_drives()) && is_blank(fs)
}

fn is_blank(fs: &FileSystem) -> bool {
    !fs.cluster().view().has_drives() && fs.db().ids().is_unused()
}

/// Returns once it is clear that the store replaces no lost one.
pub async fn hold_clients_if_blank(fs: &FileSystem) {
    let mut budget = fs.db().retry_budget();
    while may_replace_a_lost_store(fs) {
        budget.wait().await;
    }
}
