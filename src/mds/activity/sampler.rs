//! Collects every server's usage once a second while anybody watches. Watchers share the collections.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fanfs_control::activity::{DIRECTORY_DEPTH_MAX, SAMPLE_SECONDS_MAX, TopReport};
use fanfs_control::usage::{CHARGES_MAX, Charges, CollectUsage, RECORDING_TIME, Recorder};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};

use super::attribution::Tally;
use crate::MetadataServer;

const FRAME_TIME: Duration = Duration::from_secs(1);
/// Asked of all data servers together, since each may cost a look-up.
const CHARGES_PER_FRAME: usize = 8192;
const CHARGES_PER_SERVER_MIN: usize = 16;

/// What was recorded between two collections.
pub struct Frame {
    pub began_at: Instant,
    pub ended_at: Instant,
    pub own: Charges,
    /// `None` from one that is down or did not answer.
    pub data_servers: Vec<(String, Option<Charges>)>,
}

#[derive(Default)]
pub struct Sampler {
    pub recorder: Arc<Recorder>,
    /// Locked by the watcher that waits for the next one.
    latest: tokio::sync::Mutex<Option<Arc<Frame>>>,
}

impl MetadataServer {
    async fn collect_frame(&self, began_at: Instant) -> Frame {
        let members: Vec<_> = {
            let core = self.lock();
            let members = core.cluster.members(core.now);
            members.map(|(name, up)| (name.to_owned(), up.map(|(link, _)| link.clone()))).collect()
        };
        let count = (CHARGES_PER_FRAME / members.len().max(1)).max(CHARGES_PER_SERVER_MIN) as u32;
        let (ended_at, own) =
            (Instant::now(), self.sampler.recorder.collect(CollectUsage(CHARGES_MAX as u32)));
        let answers = members.into_iter().map(|(name, link)| async move {
            let answer = async { timeout(FRAME_TIME, link?.call(&CollectUsage(count))).await.ok()?.ok() };
            (name, answer.await)
        });
        Frame { began_at, ended_at, own, data_servers: join_all(answers).await }
    }

    async fn frame_after(&self, after: Instant) -> Arc<Frame> {
        let mut latest = self.sampler.latest.lock().await;
        if let Some(frame) = latest.as_ref().filter(|frame| frame.ended_at > after) {
            return frame.clone();
        }
        // Taken, so that the next watcher starts afresh if this one goes away in the middle of a collection.
        let began_at = match latest.take().filter(|frame| frame.ended_at.elapsed() < RECORDING_TIME / 2) {
            Some(frame) => frame.ended_at,
            None => self.collect_frame(after).await.ended_at,
        };
        sleep_until(began_at + FRAME_TIME).await;
        latest.insert(Arc::new(self.collect_frame(began_at).await)).clone()
    }

    pub(super) async fn sample(&self, seconds: u32, depth: u32) -> anyhow::Result<TopReport> {
        ensure!((1..=SAMPLE_SECONDS_MAX).contains(&seconds), "a sample takes 1 to {SAMPLE_SECONDS_MAX} s");
        ensure!((1..=DIRECTORY_DEPTH_MAX).contains(&depth), "the depth is from 1 to {DIRECTORY_DEPTH_MAX}");
        let (mut tally, mut after) = (Tally::new(depth as usize), Instant::now());
        while tally.time < FRAME_TIME * seconds {
            let frame = self.frame_after(after).await;
            self.attribute(&frame, &mut tally).await;
            after = frame.ended_at;
        }
        Ok(tally.report(self.volume_id()))
    }
}
