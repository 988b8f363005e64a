//! The report for `info`.

use anyhow::Context;
use fanfs_control::reports::{CopyReport, InfoReport, SegmentReport};
use fanfs_layout::FileId;

use super::Reports;
use crate::error::{FsError, quoted};
use crate::fs::Tx;
use crate::jobs::mover::pending;
use crate::objects::segments;
use crate::schema::{Body, Object, ReplicaState, Site};

fn copy_reports(tx: &Tx, object: &Object) -> Vec<CopyReport> {
    let cluster = tx.cluster();
    let current =
        object.replicas.iter().filter(|it| it.state == ReplicaState::Current && cluster.counts(it.drive));
    let on_drives = current.filter_map(|replica| {
        let record = cluster.record(replica.drive)?;
        let (node, tier, drive) = (Some(record.node.clone()), record.tier.0.clone(), record.path.clone());
        Some(CopyReport { node, tier, drive, cached: !replica.is_durable() })
    });
    let remote = object.sound_site().map(|site| {
        let tier = if let Site::Bucket { name, .. } = site { &name.0 } else { "source" }.to_owned();
        let drive = tx
            .fs()
            .objects()
            .remotes()
            .copy_of(object)
            .map(|copy| copy.location.to_string())
            .unwrap_or_default();
        CopyReport { node: None, tier, drive, cached: false }
    });
    on_drives.chain(remote).collect()
}

impl Reports {
    pub async fn info(&self, path: &[u8]) -> anyhow::Result<InfoReport> {
        let file = self.fs.named(path).await?.id;
        // An admin wants to see where a file lies most of all when a server of it is down.
        let _ = self.io.refresh(file).await;
        self.fs.commit(|tx| self.describe(tx, file)).await.with_context(|| quoted(path))
    }

    fn describe(&self, tx: &mut Tx, file: FileId) -> Result<InfoReport, FsError> {
        let inode = tx.inode(file)?;
        let kind = match inode.body {
            Body::File(_) => "file",
            Body::Directory(_) => "folder",
            Body::Symlink(_) => "symlink",
            _ => "special",
        };
        let mut report = InfoReport {
            kind: kind.to_owned(),
            size: inode.size(),
            stripe: None,
            segments: Vec::new(),
            policy: self.fs.policies().in_force().explain(tx, &inode)?,
        };
        let Body::File(body) = &inode.body else { return Ok(report) };
        report.stripe = Some(body.stripe.bytes());
        for segment in segments(tx, &inode)? {
            let range = body.stripe.range(segment.index);
            if range.start < body.size {
                report.segments.push(SegmentReport {
                    offset: range.start,
                    length: range.end.min(body.size) - range.start,
                    sealed: segment.object.is_sealed(),
                    copies: copy_reports(tx, &segment.object),
                    pending: pending(tx, &segment.object),
                });
            }
        }
        Ok(report)
    }
}
