//! The report for `info`.

use anyhow::Context;
use fanfs_control::reports::{CopyReport, InfoReport, SegmentReport};
use fanfs_layout::FileId;

use super::Drive;
use crate::MetadataServer;
use crate::core::Core;
use crate::data::{Object, Site, Standing};
use crate::error::{FsError, quoted};
use crate::namespace::Body;

impl MetadataServer {
    pub(crate) async fn info(&self, path: &[u8]) -> anyhow::Result<InfoReport> {
        let file = self.named(path).await?.id;
        // An admin wants to see where a file lies most of all when a server of it is down.
        let _ = self.refresh(file).await;
        self.durably(|core| core.info(file)).await.with_context(|| quoted(path))
    }
}

impl Core {
    fn copy_reports(&self, object: &Object) -> Vec<CopyReport> {
        let current = object
            .replicas
            .iter()
            .filter(|it| it.standing == Standing::Current && self.cluster.counts(it.drive));
        let on_drives = current.filter_map(|replica| {
            let Drive { record, .. } = self.cluster.drives.get(&replica.drive)?;
            let (node, tier, drive) = (Some(record.node.clone()), record.tier.0.clone(), record.path.clone());
            Some(CopyReport { node, tier, drive, cached: !replica.is_durable() })
        });
        let remote = object.sound_site().map(|site| {
            let tier = if let Site::Bucket { name, .. } = site { &name.0 } else { "source" }.to_owned();
            let drive = self.remote_copy(object).map(|copy| copy.location.to_string()).unwrap_or_default();
            CopyReport { node: None, tier, drive, cached: false }
        });
        on_drives.chain(remote).collect()
    }

    fn info(&mut self, file: FileId) -> Result<InfoReport, FsError> {
        let inode = self.tables.inode(file)?;
        let kind = match inode.body {
            Body::File(_) => "file",
            Body::Folder(_) => "folder",
            Body::Symlink(_) => "symlink",
            _ => "special",
        };
        let mut report = InfoReport {
            kind: kind.to_owned(),
            size: inode.size(),
            stripe: None,
            segments: Vec::new(),
            policy: self.explain_policy(&inode)?,
        };
        let Body::File(body) = &inode.body else { return Ok(report) };
        report.stripe = Some(body.stripe.bytes());
        for segment in self.tables.segments(&inode)? {
            let range = body.stripe.range(segment.index);
            if range.start < body.size {
                report.segments.push(SegmentReport {
                    offset: range.start,
                    length: range.end.min(body.size) - range.start,
                    sealed: segment.object.is_sealed(),
                    copies: self.copy_reports(&segment.object),
                    pending: self.pending(&segment.object),
                });
            }
        }
        Ok(report)
    }
}
