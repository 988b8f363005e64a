//! Rebuilding a lost store from its copy on the drives.
//!
//! A copy that has every acknowledged commit gives a store that clients cannot tell from a restarted one. Any other is
//! treated as a backup is.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use fanfs_control::reports::counted;
use fanfs_control::{EntriesReply, Progress, ReadEntries, Serial};
use fanfs_layout::{Timestamp, VolumeId};
use fanfs_store::{Store, check_format};
use tokio::time::{Instant, sleep, timeout};

use super::restore::Restoration;
use super::witnesses::{FoundCopy, Testimony, Witnesses};
use super::{read_record, restore};
use crate::fs::RestoreTime;
use crate::schema::{AdminState, COUNTERS, DRIVES, VOLUME};
use crate::shipping::begin_lineage;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RecoveryOptions {
    /// How long data servers are waited for.
    pub timeout: Duration,
    /// The recovery goes on with an older copy although the newest is on a node that has not answered.
    pub lose_data: bool,
    /// New ids are derived from this time.
    pub now: SystemTime,
}

pub struct Recovery {
    /// The node whose copy was used.
    pub node: String,
    pub last_commit_at: Timestamp,
    pub absent_nodes: Vec<String>,
    /// Why the copy may lack acknowledged commits. If it may, the store was disarmed as by a restore.
    pub shortfall: Option<String>,
    pub restoration: Restoration,
}

/// A copy as far as it has been read into the store.
struct Loaded {
    copy: FoundCopy,
    last_commit_at: Timestamp,
    damage: Option<String>,
    /// The nodes that the metadata replica knows of.
    nodes: Vec<String>,
}

pub(super) async fn recover(
    store: &Arc<Store>,
    witnesses: &Witnesses,
    options: &RecoveryOptions,
    show: impl Fn(Progress),
) -> anyhow::Result<Recovery> {
    restore::check_unused(store).await?;
    let (deadline, mut loaded) = (Instant::now() + options.timeout, None::<Loaded>);
    let (loaded, testimony) = loop {
        let is_late = Instant::now() >= deadline;
        let testimony = loaded.as_ref().map(|loaded| witnesses.testimony(loaded.copy.cluster));
        // After the testimony, so that the copy is at least as new as any in it.
        if let Some(copy) = witnesses.newest_copy()?
            && loaded.as_ref().is_none_or(|loaded| loaded.copy.held.end < copy.held.end)
        {
            loaded = Some(load(store, copy, &show).await?);
            continue;
        }
        let mut activity = "waiting for a data server that has a copy".to_owned();
        if let Some((candidate, testimony)) = loaded.take().zip(testimony) {
            let mut expected =
                testimony.missing_copy().into_iter().chain(candidate.nodes.iter().map(String::as_str));
            match expected.find(|node| !testimony.answered.contains(*node)).filter(|_| !is_late) {
                Some(node) => activity = format!("waiting for node {node:?}"),
                None => break (candidate, testimony),
            }
            loaded = Some(candidate);
        }
        ensure!(
            !is_late,
            "{} answered, and none has a copy of the metadata. Start the others, whose `join` must \
             lead to this admin address, or restore a backup",
            counted(witnesses.count() as u64, "data server has", "data servers have")
        );
        show(Progress { activity, ..Progress::default() });
        sleep(POLL_INTERVAL).await;
    };
    if let Some(node) = testimony.missing_copy().filter(|node| !testimony.nodes.contains(*node)) {
        ensure!(
            options.lose_data,
            "the newest copy is on node {node:?}, whose drives have not answered. Start it and run this again, or go on from \
             the older copy on node {:?} with --lose-data",
            loaded.copy.node
        );
    }
    let shortfall = shortfall(store, &loaded, &testimony).await?;
    let db = restore::open_imported(store).await?;
    let dropped_truncations = match shortfall {
        Some(_) => restore::disarm(&db, loaded.last_commit_at, options.now).await?,
        None => {
            // With every node away the lost store may have gone on unseen, and given clients handles of new files.
            let time = RestoreTime::new(&db, options.now).context("cannot choose new ids")?;
            let term = loaded.copy.held.end.term;
            let knows_until = testimony.newest_notice().map_or(Serial { term, count: 0 }, |it| it.issued);
            restore::transact(&db, |txn| {
                time.skip_ids(txn);
                Ok(begin_lineage(txn, knows_until))
            })
            .await?;
            0
        }
    };
    let restoration = restore::finish(&db, dropped_truncations).await?;
    let Loaded { copy, last_commit_at, nodes, .. } = loaded;
    let absent_nodes = nodes.into_iter().filter(|node| !testimony.nodes.contains(node)).collect();
    Ok(Recovery { node: copy.node, last_commit_at, absent_nodes, shortfall, restoration })
}

async fn load(store: &Store, copy: FoundCopy, show: &impl Fn(Progress)) -> anyhow::Result<Loaded> {
    restore::begin(store).await?;
    let context = || format!("cannot read the copy on node {:?}", copy.node);
    let (mut offset, mut whole_at) = (0, None);
    let damage = loop {
        let request = ReadEntries { drive: copy.drive, copy: copy.held.id, offset };
        let reply = timeout(READ_TIMEOUT, copy.link.call(&request)).await;
        let (entries, next, total) = match reply.with_context(context)?.with_context(context)? {
            EntriesReply::Entries { entries, next, total } => (entries, next, total),
            EntriesReply::Damaged { reason } => break Some(reason),
            EntriesReply::Failed { reason } => bail!("{}: {reason:?}", context()),
        };
        let mut changes = Vec::new();
        for entry in entries.iter() {
            check_format(entry.format).with_context(context)?;
            changes.extend(entry.changes.decode_all().with_context(context)?);
            whole_at = entry.is_whole.then_some(entry.written_at);
        }
        store.import(&changes).await?;
        show(Progress { activity: format!("reading the copy on node {:?}", copy.node), done: next, total });
        if next >= total {
            break None;
        }
        offset = next;
    };
    let Some(last_commit_at) = whole_at else {
        bail!("{}: its image is damaged ({:?}); restore a backup", context(), damage.unwrap_or_default());
    };
    let nodes = nodes_in_use(store).await?;
    Ok(Loaded { copy, last_commit_at, damage, nodes })
}

/// Gives what shows that the lost store got further than the copy, if anything does.
async fn shortfall(store: &Store, loaded: &Loaded, testimony: &Testimony) -> anyhow::Result<Option<String>> {
    let term = read_record(store, VOLUME.at(())).await?.context("the copy holds no volume")?.term;
    let last_object =
        VolumeId::ROOT.object(read_record(store, COUNTERS.at(())).await?.unwrap_or_default().last_object);
    Ok(if let Some(damage) = &loaded.damage {
        Some(format!("the rest of the copy is damaged ({damage:?})"))
    } else if let Some(node) = testimony.missing_copy() {
        Some(format!("there was a newer copy on node {node:?}"))
    } else if testimony.newest_notice().is_some_and(|notice| notice.current.is_none()) {
        Some("the metadata server went on without a copy".into())
    } else if testimony
        .drives
        .iter()
        .any(|drive| drive.epoch.term() > term || drive.newest_object > last_object)
    {
        Some("they hold data that was written later".into())
    } else {
        None
    })
}

/// Gives the nodes that have a drive, in the order in which they first joined.
async fn nodes_in_use(store: &Store) -> anyhow::Result<Vec<String>> {
    let (drives, mut nodes) = (DRIVES.all(), Vec::new());
    for (_, value) in store.scan(drives.prefix(), drives.prefix(), usize::MAX).await? {
        let record = drives.first().decode(value).context("the record of a drive is damaged")?;
        if record.admin_state != AdminState::Removed && !nodes.contains(&record.node) {
            nodes.push(record.node);
        }
    }
    Ok(nodes)
}
