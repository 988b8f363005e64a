//! `source list`, and what `status` says of the same: the imports, and how much still depends on each one's source.

use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::SourceReport;
use fanfs_control::reports::SourceStatus;

use super::ledger::Ledger;
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::tables::Tables;
use crate::tasks::Meter;

/// An import whose folder exists, or whose source is still needed.
pub struct Import {
    /// Where its folder is, or was last imported into if it is gone. Release 0.1 did not note the latter.
    pub path: Option<Bytes>,
    pub source: Source,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Tables {
    pub(super) fn imports(&mut self) -> Result<Vec<Import>, FsError> {
        let mut imports = Vec::new();
        for job in self.jobs()? {
            let path = match self.path_of(job.top)? {
                Some(path) => Some(if path.is_empty() { "/".into() } else { path.into() }),
                None if self.source_usage(&job.source)?.is_some() => self.get(&Ledger(job.top).path_key())?,
                None => continue,
            };
            imports.push(Import { path, source: job.source });
        }
        for usage in self.source_usages()? {
            if imports.iter().all(|import| import.source.address() != usage.source.address()) {
                imports.push(Import { path: None, source: usage.source });
            }
        }
        imports.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(imports)
    }
}

impl Core {
    /// The sources on which something depends. It reads one row for each.
    pub fn source_statuses(&mut self) -> Result<Vec<SourceStatus>, FsError> {
        let statuses = self.tables.source_usages()?.into_iter().map(|usage| SourceStatus {
            source: text(usage.source.address()),
            bytes_left: usage.bytes,
            segments_left: usage.objects,
        });
        Ok(statuses.collect())
    }
}

impl MetadataServer {
    pub(crate) async fn list_sources(&self, meter: &Meter) -> Result<Vec<SourceReport>, FsError> {
        meter.set("finding what depends on sources", 0, 0);
        self.index_dependents().await?;
        let mut reports = Vec::new();
        for Import { path, source } in self.durably(|core| core.tables.imports()).await? {
            let files_left = self.count_files(&source, meter).await?;
            let usage = self.durably(|core| core.tables.source_usage(&source)).await?;
            reports.push(SourceReport {
                path: path.as_deref().map(text),
                source: text(source.address()),
                files_left: usage.as_ref().map_or(0, |_| files_left),
                bytes_left: usage.map_or(0, |usage| usage.bytes),
            });
        }
        Ok(reports)
    }

    /// How many of the source's files are needed. Each counts once, however many names and snapshots it has here.
    async fn count_files(&self, source: &Source, meter: &Meter) -> Result<u64, FsError> {
        let total = self.transact(|core| core.tables.source_usage(source)).0?.map_or(0, |it| it.objects);
        let (mut files, mut done, mut last) = (0, 0, None);
        loop {
            let page = self.in_turn(|core| core.tables.dependents(source, last)).await?;
            if page.is_empty() {
                return Ok(files);
            }
            for dependent in page {
                files += u64::from(last.is_none_or(|last| last.file != dependent.file));
                (last, done) = (Some(dependent), done + 1);
            }
            meter.set("counting files", total.min(done), total);
        }
    }
}
