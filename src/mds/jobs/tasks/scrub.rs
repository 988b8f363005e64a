//! `scrub`: one whole pass of the mover's, at once.

use fanfs_control::Meter;
use fanfs_control::reports::TaskReport;
use fanfs_layout::ObjectId;

use super::Tasks;
use crate::io::Verification;
use crate::jobs::mover::scrub_bytes;

impl Tasks {
    pub(super) async fn scrub(&self, meter: &Meter) -> anyhow::Result<TaskReport> {
        let (total, mut done) = (self.fs.attempt(scrub_bytes).await?, 0);
        let (mut good, mut bad, mut unread) = (0, 0, 0);
        let mut pass = self.mover.scrub_pass(ObjectId::default());
        while let Some(page) = self.mover.scrub_page(&mut pass).await? {
            for verification in page.verifications {
                match verification {
                    Ok(Verification::Good) => good += 1,
                    Ok(Verification::Bad) => bad += 1,
                    Ok(Verification::Moot) => {}
                    Err(_) => unread += 1,
                }
            }
            done += page.bytes;
            meter.set("verifying", done.min(total), total);
        }
        let mut findings = vec![format!("Verified {} copies, of which {bad} were damaged.", good + bad)];
        if unread > 0 {
            findings.push(format!("{unread} copies are out of reach, or kept changing, and were not read."));
        }
        self.conclude_repairs(findings, unread == 0, meter).await
    }
}
