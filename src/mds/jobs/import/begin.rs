//! The course of `fanfs import`: checking the source on every data server, beginning its job, and the run.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{
    Child, Cursor, ImportQuery, ProblemKind, Question, ScanReply, Scanned, TransferReport,
};
use fanfs_control::{Meter, Source};
use fanfs_layout::{FileId, NamespacePath};
use futures_util::future::try_join_all;

use super::Imports;
use super::accounts::{completed, remember_account};
use super::gates::confine;
use super::job::{Start, begin_job, make_directories};
use super::ledger::{forget_deleted_imports, is_retired};
use super::mounts::check_still_mounted;
use super::run::Run;
use super::scanner::{Scanner, UNEXPECTED, ask, check_on};
use crate::error::{FsError, quoted};
use crate::namespace::resolve;
use crate::schema::{IMPORTS, ImportJob};

/// How many of the source's first names are looked for on the other data servers.
const SAMPLE_NAMES: usize = 16;

/// A bucket's permissions do not say who its readers are here, so its objects are their owner's alone.
const OBJECT_MODE: u32 = 0o600;

const OTHERS_READ: u32 = 0o004;

/// Gives the source in its canonical form, and its top directory. Every data server must see the same, since any may
/// be asked for any file.
async fn check(
    source: &Source,
    scanners: &[impl Scanner],
    accepts_empty: bool,
) -> anyhow::Result<(Source, Scanned)> {
    let (first, others) = scanners.split_first().context("no data server is up")?;
    let (source, top) = check_on(first, source).await?;
    let list = Question::List { path: Bytes::new(), cursor: Cursor::Start };
    let ScanReply::Page(page) = ask(first, &source, list).await? else { bail!(UNEXPECTED) };
    if let Source::Prefix(_) = source
        && page.entries.is_empty()
        && page.skipped.is_empty()
        && page.next.is_none()
        && !accepts_empty
    {
        bail!(
            "no key lies below {}; if that is as it should be, add --accept-empty",
            quoted(source.address())
        );
    }
    let child = |entry: &Scanned| Child { name: entry.name.clone(), is_directory: entry.item.is_directory() };
    let children = page.entries.iter().take(SAMPLE_NAMES).map(child).collect();
    let (lacks, checked) = (&Question::Lacks { path: Bytes::new(), children }, &source);
    let checks = others.iter().map(|other| async move {
        let is_same = check_on(other, checked).await?.0 == *checked
            && matches!(ask(other, checked, lacks.clone()).await?,
                ScanReply::Lacking { is_lacking, .. } if is_lacking.is_empty() || is_lacking.contains(&false));
        let (one, other, source) = (first.name(), other.name(), quoted(checked.address()));
        ensure!(is_same, "{source} is not the same on the data servers {one:?} and {other:?}; is it mounted on both?");
        Ok(())
    });
    try_join_all(checks).await?;
    Ok((source, top))
}

/// Gives the job that the command asks for, with what it leaves open as in the `known` one.
fn wanted_job(query: &ImportQuery, top: FileId, source: &Source, known: Option<&ImportJob>) -> ImportJob {
    let owner = query.owner.or(known.map(|job| job.owner)).unwrap_or_default();
    let mode = query.mode.or(known.map(|job| job.mode)).unwrap_or(OBJECT_MODE);
    ImportJob { top, source: source.without_account(), owner, mode, record: None, names: 0 }
}

/// Warns of a mode that the command has not asked for. Release 0.1 has stored its default of 644 as if it had been.
fn check_mode(query: &ImportQuery, job: &ImportJob, report: &mut TransferReport) {
    let mode = job.mode;
    if matches!(job.source, Source::Prefix(_)) && query.mode.is_none() && mode & OTHERS_READ != 0 {
        let reason = format!(
            "its objects, new ones too, have the mode {mode:o} of an earlier run, so everyone can read them; \
             --mode 600 makes them private"
        );
        report.note(ProblemKind::Warning, b"", reason);
    }
}

impl Imports {
    pub(super) async fn import(
        &self,
        query: ImportQuery,
        scanners: &[impl Scanner],
        meter: &Meter,
    ) -> anyhow::Result<TransferReport> {
        let (fs, named) = (&*self.fs, || quoted(&query.path));
        let path = NamespacePath::parse(&query.path).ok_or(FsError::BadName).with_context(named)?;
        meter.set("checking the source", 0, 0);
        let known =
            fs.commit(|tx| resolve(tx, path.names())?.map_or(Ok(None), |top| tx.get(&IMPORTS.at(top))));
        let known = known.await.with_context(named)?;
        let earlier = known.as_ref().map(|job| &job.source);
        let source = fs.attempt(|tx| completed(tx, query.source.clone(), earlier)).await?;
        let (source, found) = check(&source, scanners, query.accepts_empty).await?;
        let scanner = &scanners[0];
        let ScanReply::Gates(gates) = ask(scanner, &source, Question::Gates).await? else {
            bail!(UNEXPECTED)
        };
        let known = known.filter(|job| job.source.address() == source.address());

        let (top, holder) = (make_directories(fs, &path).await.with_context(named)?, Arc::new(()));
        meter.set("waiting for another import into this directory", 0, 0);
        self.hold(top, &holder).await;
        meter.set("forgetting imports that were deleted", 0, 0);
        self.mover.index_dependents().await?;
        forget_deleted_imports(fs).await?;
        if let Some(known @ ImportJob { source: Source::Directory(_), .. }) = &known
            && !query.accepts_empty
        {
            check_still_mounted(fs, known, scanner).await?;
        }

        let (job, mut report) = (wanted_job(&query, top, &source, known.as_ref()), TransferReport::default());
        if let Some(loss) = &found.warning {
            report.note(ProblemKind::Warning, b"", loss);
        }
        check_mode(&query, &job, &mut report);
        let mut found = Scanned { item: job.dressed(found.item), ..found };
        found.warning = confine(&self.groups, &mut found.item, &gates).await?;
        let begun = fs.commit(|tx| {
            let begun = begin_job(tx, job.clone(), &found)?;
            if begun.is_ok() {
                remember_account(tx, &source);
            }
            Ok(begun)
        });
        let Start { job, place, gate, problems } = begun.await.with_context(named)?.map_err(|other| {
            let other = quoted(other.address());
            anyhow!("{} was imported from {other}; import another source into another directory", named())
        })?;
        for (kind, reason) in problems {
            report.note(kind, b"", reason);
        }

        let run = Run::new(self, (scanner, source.clone()), job, &query, report, meter).await?;
        let mut report = run.finish(place, gate).await?;
        // Whoever has retired the source counts on not needing it.
        if fs.commit(|tx| is_retired(tx, top)).await?
            && let Some(left) = self.move_in(&source, meter).await?
        {
            for (file, reason) in left.files {
                report.note(ProblemKind::Failed, b"", format!("cannot move in {file}: {reason}"));
            }
        }
        Ok(report)
    }
}
