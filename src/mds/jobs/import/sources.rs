//! `source list`, and what `status` says of the same: the imports, and how much still depends on each one's source.

use bytes::Bytes;
use fanfs_control::import::SourceReport;
use fanfs_control::reports::SourceStatus;
use fanfs_control::{Meter, Source};

use super::Imports;
use crate::error::FsError;
use crate::namespace::path_of;
use crate::objects::{dependents, source_usage};
use crate::schema::{IMPORTS, Ledger, SOURCE_USAGE};
use crate::txn::Txn;

/// An import whose directory exists, or whose source is still needed.
pub struct Import {
    /// Where its directory is, or was last imported into if it is gone. Release 0.1 did not note the latter.
    pub path: Option<Bytes>,
    pub source: Source,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn imports(txn: &mut Txn) -> Result<Vec<Import>, FsError> {
    let mut imports = Vec::new();
    for job in txn.scan_all(&IMPORTS.all())? {
        let path = match path_of(txn, job.top) {
            Ok(Some(path)) => Some(if path.is_empty() { "/".into() } else { path.into() }),
            Ok(None) if source_usage(txn, &job.source)?.is_none() => continue,
            Ok(None) | Err(FsError::TooDeep) => txn.get(&Ledger(job.top).path())?,
            Err(error) => return Err(error),
        };
        imports.push(Import { path, source: job.source });
    }
    for usage in txn.scan_all(&SOURCE_USAGE.all())? {
        if imports.iter().all(|import| import.source.address() != usage.source.address()) {
            imports.push(Import { path: None, source: usage.source });
        }
    }
    imports.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(imports)
}

/// Gives the sources on which something depends. It reads one row for each.
pub fn source_statuses(txn: &mut Txn) -> Result<Vec<SourceStatus>, FsError> {
    let statuses = txn.scan_all(&SOURCE_USAGE.all())?.into_iter().map(|usage| SourceStatus {
        source: text(usage.source.address()),
        bytes_left: usage.bytes,
        segments_left: usage.objects,
    });
    Ok(statuses.collect())
}

impl Imports {
    pub async fn list_sources(&self, meter: &Meter) -> Result<Vec<SourceReport>, FsError> {
        meter.set("finding what depends on sources", 0, 0);
        self.mover.index_dependents().await?;
        let mut reports = Vec::new();
        for Import { path, source } in self.fs.commit(|tx| imports(tx)).await? {
            let files_left = self.count_files(&source, meter).await?;
            let usage = self.fs.commit(|tx| source_usage(tx, &source)).await?;
            reports.push(SourceReport {
                path: path.as_deref().map(text),
                source: text(source.address()),
                files_left: usage.as_ref().map_or(0, |_| files_left),
                bytes_left: usage.map_or(0, |usage| usage.bytes),
            });
        }
        Ok(reports)
    }

    /// Counts the source's files that are needed. Each counts once, however many names and snapshots it has here.
    async fn count_files(&self, source: &Source, meter: &Meter) -> Result<u64, FsError> {
        let total = self.fs.attempt(|tx| source_usage(tx, source)).await?.map_or(0, |it| it.objects);
        let (mut files, mut done, mut last) = (0, 0, None);
        loop {
            let page = self.fs.commit(|tx| dependents(tx, source, last)).await?;
            if page.is_empty() {
                return Ok(files);
            }
            for dependent in page {
                files += u64::from(last.is_none_or(|last| last.file != dependent.file));
                last = Some(dependent);
                done += 1;
            }
            meter.set("counting files", total.min(done), total);
        }
    }
}
