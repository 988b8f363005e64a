//! Shows a command how far the server has come with it.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{Link, Progress};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// How far a task has come.
#[derive(Default)]
pub struct Meter(Mutex<Progress>);

impl Meter {
    pub fn set(&self, activity: &str, done: u64, total: u64) {
        *self.0.lock() = Progress { activity: activity.to_owned(), done, total };
    }

    /// Ends once the command has gone. One that shows no progress only refuses the call.
    pub async fn show(&self, link: &Link) -> Option<Infallible> {
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let progress = self.0.lock().clone();
            if link.call(&progress).await.is_err() && link.connection().is_closed() {
                return None;
            }
        }
    }
}
