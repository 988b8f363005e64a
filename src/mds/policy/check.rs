//! `fanfs policy check`: what other rules would change. It changes nothing itself.

use std::collections::BTreeMap;

use fanfs_control::policy::{Amount, Change, ChangeKind, CheckReport};
use fanfs_layout::{Destination, Placement, Rule, Tier};

use super::sweep::{Bookmark, Page};
use super::{RuleSet, WORK_PER_TURN};
use crate::MetadataServer;
use crate::cluster::Zone;
use crate::core::Core;
use crate::data::{Segment, Site};
use crate::error::FsError;
use crate::namespace::Inode;
use crate::tables::Tables;
use crate::tasks::Meter;
use crate::volume::ROOT;

#[derive(Default)]
struct Survey {
    ahead: Vec<Bookmark>,
    entries: u64,
    report: CheckReport,
    changes: BTreeMap<(ChangeKind, String, String), Amount>,
}

fn count(amount: &mut Amount, bytes: u64) {
    *amount = Amount { files: amount.files + 1, bytes: amount.bytes.saturating_add(bytes) };
}

/// The settings that move data, as the report names them. A bucket has no count of copies.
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

impl Tables {
    /// A warning for each rule whose path leads nowhere, as after a slip or a rename.
    pub fn missing_paths(&mut self, rules: &[Rule]) -> Vec<String> {
        let mut warnings = Vec::new();
        for (number, Rule { path, .. }) in (1..).zip(rules) {
            // `status` must answer although a record on the way is damaged.
            if self.resolve(path.names()) == Ok(None) {
                warnings.push(format!("Rule {number} matches nothing: its path \"{path}\" does not exist."));
            }
        }
        warnings
    }
}

impl Core {
    /// A sentence for each rule that names a tier which no node has.
    pub fn missing_tiers(&self, rules: &[Rule]) -> Vec<String> {
        let mut warnings = Vec::new();
        for (number, rule) in (1..).zip(rules) {
            let durable =
                if let Some(Destination::Drives(tier)) = &rule.destination { Some(tier) } else { None };
            let tiers =
                durable.into_iter().chain(rule.cache.iter().flatten()).filter(|tier| !tier.is_default());
            warnings.extend(tiers.filter(|tier| !self.cluster.has_drives_in(Zone::Tier(tier))).map(|tier| {
                format!("Rule {number} cannot be met: no node has the tier {tier}. Set `ds.tier` on one.")
            }));
        }
        warnings
    }

    fn survey_file(&mut self, rules: &RuleSet, mut inode: Inode, survey: &mut Survey) -> Result<(), FsError> {
        let Some(ruling) = self.rule_on(rules, &mut inode)? else { return Ok(()) };
        let (file, wanted) = (inode.file()?, ruling.settings.placement);
        let mut bytes =
            if file.unsealed_segments > 0 { file.size } else { file.size.min(file.allocated_bytes) };
        if inode.is_frozen {
            for Segment { object, .. } in self.tables.segments(&inode)? {
                if self.is_with_its_maker(&object)? {
                    bytes = bytes.saturating_sub(object.allocated_bytes);
                }
            }
            if bytes == 0 {
                return Ok(());
            }
        }
        count(&mut survey.report.examined, bytes);
        if wanted == file.placement || file.segment_limit == 0 {
            return Ok(());
        }
        let mut remotes =
            self.tables.segments(&inode)?.into_iter().filter_map(|segment| segment.object.remote);
        let is_imported = remotes.any(|remote| matches!(remote.site, Site::Source(_)));
        let mut is_changed = false;
        for ((kind, old), (_, new)) in
            settings(&file.placement, is_imported).into_iter().zip(settings(&wanted, is_imported))
        {
            if let Some((from, to)) = old.zip(new).filter(|(old, new)| old != new) {
                count(survey.changes.entry((kind, from, to)).or_default(), bytes);
                is_changed = true;
            }
        }
        if is_changed {
            count(&mut survey.report.changed, bytes);
        }
        Ok(())
    }

    fn survey_turn(&mut self, rules: &RuleSet, survey: &mut Survey) -> Result<(), FsError> {
        let mut work = 0;
        while work < WORK_PER_TURN
            && let Some(bookmark) = survey.ahead.pop()
        {
            let Page { folders, files, rest } = self.tables.page_from(bookmark, &mut work)?;
            survey.entries += (folders.len() + files.len()) as u64;
            // Depth first, so that few folders wait at a time.
            survey.ahead.extend(rest.into_iter().chain(folders.into_iter().map(Bookmark::start_of)));
            files.into_iter().try_for_each(|inode| self.survey_file(rules, inode, survey))?;
        }
        Ok(())
    }
}

impl MetadataServer {
    pub(super) async fn check_policies(
        &self,
        rules: &RuleSet,
        meter: &Meter,
    ) -> Result<CheckReport, FsError> {
        let mut survey = Survey { ahead: vec![Bookmark::start_of(ROOT)], ..Survey::default() };
        let total = self.durably(|core| core.tables.counters()).await?.files;
        while !survey.ahead.is_empty() {
            meter.set("checking files", survey.entries.min(total), total);
            self.in_turn(|core| core.survey_turn(rules, &mut survey)).await?;
        }
        let changes =
            survey.changes.into_iter().map(|((kind, from, to), amount)| Change { kind, from, to, amount });
        let mut warnings = self.lock().missing_tiers(&rules.rules);
        warnings.extend(self.durably(|core| Ok(core.tables.missing_paths(&rules.rules))).await?);
        Ok(CheckReport { changes: changes.collect(), warnings, ..survey.report })
    }
}
