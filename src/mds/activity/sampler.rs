//! Collects every server's usage once a second while anybody watches. Watchers share the collections.

use std::sync::Arc;
use std::time::Duration;

use fanfs_control::usage::{CHARGES_MAX, Charges, CollectUsage, RECORDING_TIME, Recorder};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};

use crate::cluster::Cluster;

pub(super) const FRAME_TIME: Duration = Duration::from_secs(1);
/// All data servers together are asked for this many charges, since each may cost a look-up.
const CHARGES_PER_FRAME: usize = 8192;
const CHARGES_PER_SERVER_MIN: usize = 16;

/// What was recorded between two collections.
pub struct Frame {
    pub began_at: Instant,
    pub ended_at: Instant,
    pub own: Charges,
    /// A server that is down or did not answer has `None`.
    pub data_servers: Vec<(String, Option<Charges>)>,
}

#[derive(Default)]
pub struct Sampler {
    recorder: Arc<Recorder>,
    /// The watcher that waits for the next frame holds this lock.
    latest: tokio::sync::Mutex<Option<Arc<Frame>>>,
}

impl Sampler {
    pub fn recorder(&self) -> &Arc<Recorder> {
        &self.recorder
    }

    async fn collect_frame(&self, cluster: &Cluster, began_at: Instant) -> Frame {
        let members: Vec<_> =
            cluster.view().members().map(|member| (member.name, member.up.map(|(link, _)| link))).collect();
        let count = (CHARGES_PER_FRAME / members.len().max(1)).max(CHARGES_PER_SERVER_MIN) as u32;
        let (ended_at, own) = (Instant::now(), self.recorder.collect(CollectUsage(CHARGES_MAX as u32)));
        let answers = members.into_iter().map(|(name, link)| async move {
            let answer = async { timeout(FRAME_TIME, link?.call(&CollectUsage(count))).await.ok()?.ok() };
            (name, answer.await)
        });
        Frame { began_at, ended_at, own, data_servers: join_all(answers).await }
    }

    pub async fn frame_after(&self, cluster: &Cluster, after: Instant) -> Arc<Frame> {
        let mut latest = self.latest.lock().await;
        if let Some(frame) = latest.as_ref().filter(|frame| frame.ended_at > after) {
            return frame.clone();
        }
        // The frame is taken, so that the next watcher starts afresh if this one goes away during a collection.
        let began_at = match latest.take().filter(|frame| frame.ended_at.elapsed() < RECORDING_TIME / 2) {
            Some(frame) => frame.ended_at,
            None => self.collect_frame(cluster, after).await.ended_at,
        };
        sleep_until(began_at + FRAME_TIME).await;
        latest.insert(Arc::new(self.collect_frame(cluster, began_at).await)).clone()
    }
}
