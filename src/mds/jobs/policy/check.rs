//! `fanfs policy check`: what other rules would change. It changes nothing itself.

use std::collections::BTreeMap;

use fanfs_control::Meter;
use fanfs_control::policy::{Amount, Change, ChangeKind, CheckReport};
use fanfs_layout::{Destination, FileId, Placement, Tier};

use crate::error::FsError;
use crate::fs::FileSystem;
use crate::namespace::{DirectoryPage, Walk};
use crate::objects::{Segment, is_with_its_maker, segments};
use crate::policy::RuleSet;
use crate::schema::{ROOT, Site};
use crate::txn::Txn;

/// A setting that would change, with its old value and its new one.
type Difference = (ChangeKind, String, String);

/// What the rules would do to one file.
struct Finding {
    bytes: u64,
    differences: Vec<Difference>,
}

fn count(amount: &mut Amount, bytes: u64) {
    *amount = Amount { files: amount.files + 1, bytes: amount.bytes.saturating_add(bytes) };
}

/// Gives the settings that move data, as the report names them. A bucket has no count of copies.
fn settings(placement: &Placement, is_imported: bool) -> [(ChangeKind, Option<String>); 3] {
    let copies = Some(placement.copies.to_string());
    let (tier, copies) = match &placement.destination {
        Destination::Unset if is_imported => ("imported source".to_owned(), None),
        Destination::Unset => (Tier::default().0, copies),
        Destination::Drives(tier) => (tier.0.clone(), copies),
        Destination::Bucket(tier) => (format!("bucket {}", tier.0), None),
    };
    let cache = placement.cache.as_ref().map_or("none", |tier| &tier.0).to_owned();
    [(ChangeKind::Tier, Some(tier)), (ChangeKind::Copies, copies), (ChangeKind::Cache, Some(cache))]
}

/// Gives `None` for a file that the rules have no say in.
fn examine(txn: &mut Txn, rules: &RuleSet, id: FileId) -> Result<Option<Finding>, FsError> {
    let Some(inode) = txn.find_inode(id)? else { return Ok(None) };
    let Some((ruling, _)) = rules.rule_on(txn, &inode)? else { return Ok(None) };
    let (file, wanted) = (inode.file()?, ruling.settings.placement);
    let mut bytes = if inode.is_unsealed() { file.size } else { file.size.min(file.allocated_bytes) };
    if inode.is_read_only {
        for Segment { object, .. } in segments(txn, &inode)? {
            if is_with_its_maker(txn, &object)? {
                bytes = bytes.saturating_sub(object.allocated_bytes);
            }
        }
        if bytes == 0 {
            return Ok(None);
        }
    }
    let mut differences = Vec::new();
    if wanted != file.placement && file.segment_limit > 0 {
        let is_imported = segments(txn, &inode)?
            .iter()
            .filter_map(|segment| segment.object.remote.as_ref())
            .any(|remote| matches!(remote.site, Site::Source(_)));
        for ((kind, old), (_, new)) in
            settings(&file.placement, is_imported).into_iter().zip(settings(&wanted, is_imported))
        {
            if let Some((from, to)) = old.zip(new).filter(|(old, new)| old != new) {
                differences.push((kind, from, to));
            }
        }
    }
    Ok(Some(Finding { bytes, differences }))
}

fn examine_page(txn: &mut Txn, rules: &RuleSet, page: &DirectoryPage) -> Result<Vec<Finding>, FsError> {
    // Every file is looked at before any error counts, so that the rows which they miss are fetched together.
    let findings: Vec<_> = page.own_files().map(|file| examine(txn, rules, file.inode.id)).collect();
    findings.into_iter().filter_map(Result::transpose).collect()
}

pub(super) async fn check(fs: &FileSystem, rules: &RuleSet, meter: &Meter) -> Result<CheckReport, FsError> {
    let (mut report, mut changes) = (CheckReport::default(), BTreeMap::<Difference, Amount>::new());
    let (mut walk, mut entries, total) =
        (Walk::below(ROOT).with_snapshots(), 0, fs.db().ids().counters().files);
    meter.set("checking files", 0, total);
    while let Some(page) = fs.next_page(&mut walk).await? {
        for Finding { bytes, differences } in fs.attempt(|tx| examine_page(tx, rules, &page)).await? {
            count(&mut report.examined, bytes);
            if !differences.is_empty() {
                count(&mut report.changed, bytes);
            }
            for difference in differences {
                count(changes.entry(difference).or_default(), bytes);
            }
        }
        entries += (page.subdirectories.len() + page.own_files().count()) as u64;
        meter.set("checking files", entries.min(total), total);
    }
    report.changes =
        changes.into_iter().map(|((kind, from, to), amount)| Change { kind, from, to, amount }).collect();
    report.warnings = rules.missing_tiers(&fs.cluster().view());
    report.warnings.extend(fs.commit(|tx| Ok(rules.missing_paths(tx))).await?);
    Ok(report)
}
