//! One copy's feed: the image, and then each commit, one entry at a time.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, bail};
use fanfs_control::{AppendEntry, AppendReply, CommitNumber, DriveUuid, Link, Serial, StoredImage};
use fanfs_layout::DriveId;
use fanfs_rt::task;
use fanfs_store::{CommitLog, Image};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Positions;

/// The copy that a stream writes to.
#[derive(Clone)]
pub struct Target {
    pub copy: Serial,
    pub drive: DriveId,
    pub uuid: DriveUuid,
    pub link: Link,
}

#[derive(Clone, Default)]
pub struct Progress {
    /// The last commit that the replica has.
    pub end: CommitNumber,
    /// The copy is whole, and its last entry had every commit that had begun.
    pub has_caught_up: bool,
    pub bytes: u64,
    /// The stored image, once the replica is whole.
    pub image: Option<StoredImage>,
    /// The entry that has no answer yet was sent then.
    pub asked_at: Option<Instant>,
    pub failure: Option<String>,
    /// The copy's answers let commits be acknowledged.
    pub is_current: bool,
}

/// The feed of one copy, which ends when this is dropped.
pub struct Stream {
    pub target: Target,
    feed: Arc<Feed>,
    _running: DropGuard,
}

struct Feed {
    log: CommitLog,
    positions: Positions,
    progress: Mutex<Progress>,
    /// Signals that the stream has failed, or that a whole replica has stored an entry while it is not current.
    wake: Arc<Notify>,
}

impl Stream {
    /// Goes on with a whole copy after the commit `resumed`, or else makes a new one.
    pub(super) fn start(
        (log, positions, wake): (CommitLog, Positions, Arc<Notify>),
        target: Target,
        resumed: Option<CommitNumber>,
    ) -> Self {
        let (image, end) = resumed.map_or_else(|| log.begin_image(), |end| (Image::Walked(end), end));
        let progress = Mutex::new(Progress { end, ..Progress::default() });
        let (feed, running) = (Arc::new(Feed { log, positions, progress, wake }), CancellationToken::new());
        task::spawn(running.clone().run_until_cancelled_owned(feed.clone().run(target.clone(), image, end)));
        Self { target, feed, _running: running.drop_guard() }
    }

    pub fn progress(&self) -> Progress {
        self.feed.progress.lock().clone()
    }

    pub fn set_current(&self, is_current: bool) {
        let mut progress = self.feed.progress.lock();
        progress.is_current = is_current;
        if is_current {
            self.feed.log.note_copied(progress.end);
        }
    }
}

impl Feed {
    async fn run(self: Arc<Self>, target: Target, image: Image, end: CommitNumber) {
        let failure = tokio::select! {
            biased;
            () = target.link.connection().closed() => "its link is closed".to_owned(),
            Err(cause) = self.send_entries(&target, image, end) => format!("{cause:#}"),
        };
        self.progress.lock().failure = Some(failure);
        self.wake.notify_one();
    }

    async fn send_entries(
        &self,
        target: &Target,
        mut image: Image,
        mut end: CommitNumber,
    ) -> anyhow::Result<Infallible> {
        // The first entry is sent even if it is empty. It shows that the drive takes writes, and drops an entry that the
        // store lost in a crash.
        let mut after = image.is_whole_at(end).then(|| self.positions.of(end));
        loop {
            let batch = self.log.next_batch(end, &mut image).await?;
            end = batch.end;
            let (is_whole, position) = (image.is_whole_at(end), self.positions.of(end));
            let has_caught_up = is_whole && batch.is_latest;
            let entry = batch.into_entry(position, is_whole);
            let order =
                AppendEntry { drive: target.uuid, copy: target.copy, after: after.replace(position), entry };
            self.progress.lock().asked_at = Some(Instant::now());
            match target.link.call(&order).await.context("no answer")? {
                AppendReply::Stored { bytes, image } => self.note_stored(end, has_caught_up, bytes, image),
                AppendReply::Failed { reason } => bail!("{reason:?}"),
            }
            if is_whole {
                self.log.passes(end).await;
            }
        }
    }

    fn note_stored(&self, end: CommitNumber, has_caught_up: bool, bytes: u64, image: Option<StoredImage>) {
        let mut progress = self.progress.lock();
        *progress = Progress { end, has_caught_up, bytes, image, asked_at: None, ..progress.clone() };
        if progress.is_current {
            self.log.note_copied(end);
        } else if image.is_some() {
            self.wake.notify_one();
        }
    }
}
