//! `scrub`: one whole pass of the mover's, at once.

use fanfs_control::reports::TaskReport;
use fanfs_layout::ObjectId;

use super::Meter;
use crate::MetadataServer;
use crate::core::Core;
use crate::mover::Verdict;

impl MetadataServer {
    pub(super) async fn scrub(&self, meter: &Meter) -> anyhow::Result<TaskReport> {
        let (total, mut done, mut after) = (self.transact(Core::scrub_bytes).0?, 0, ObjectId::default());
        let (mut good, mut bad, mut unread) = (0, 0, 0);
        while let Some(page) = self.scrub_page(after).await? {
            for verdict in page.verdicts {
                match verdict {
                    Ok(Verdict::Good) => good += 1,
                    Ok(Verdict::Bad) => bad += 1,
                    Ok(Verdict::Moot) => {}
                    Err(_) => unread += 1,
                }
            }
            (after, done) = (page.last, done + page.bytes);
            meter.set("verifying", done.min(total), total);
        }
        let mut findings = vec![format!("Verified {} copies, of which {bad} were damaged.", good + bad)];
        if unread > 0 {
            findings.push(format!("{unread} copies are out of reach, or kept changing, and were not read."));
        }
        self.conclude_repairs(findings, unread == 0, meter).await
    }
}
