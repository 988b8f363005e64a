//! Stands in for the metadata server on its admin address, and hears what the data servers' drives hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::bail;
use fanfs_control::{
    CopyNotice, DriveUuid, Handler, HeldCopy, Join, JoinReply, JoiningDrive, Link, Procedure, QueryReply,
    Role,
};
use fanfs_layout::ClusterId;
use fanfs_rpc::Rejection;
use fanfs_xdr::{Decoder, Encoder};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Witnesses {
    /// Each node's latest join.
    joins: Mutex<BTreeMap<String, (Link, Join)>>,
}

/// A whole copy, and the way to it.
pub struct FoundCopy {
    pub cluster: ClusterId,
    pub node: String,
    pub drive: DriveUuid,
    pub link: Link,
    pub held: HeldCopy,
}

/// What the drives of one cluster have shown so far.
#[derive(Default)]
pub struct Testimony {
    pub answered: BTreeSet<String>,
    /// The nodes that have answered with a drive of the cluster. A machine that replaces a lost one has none.
    pub nodes: BTreeSet<String>,
    pub drives: Vec<JoiningDrive>,
}

impl Handler for Witnesses {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        Ok(match procedure {
            Procedure::AskRole => Encoder::of(&Role::Active),
            Procedure::Join => {
                let join: Join = arguments.get()?;
                self.joins.lock().insert(join.name.clone(), (link, join));
                Encoder::of(&JoinReply::Recovering)
            }
            Procedure::Query => {
                Encoder::of(&QueryReply::Failed { reason: "`fanfs recover` is rebuilding the store".into() })
            }
            _ => return Err(Rejection::ProcedureUnavailable),
        })
    }
}

impl Witnesses {
    pub(super) fn count(&self) -> usize {
        self.joins.lock().len()
    }

    pub(super) fn newest_copy(&self) -> anyhow::Result<Option<FoundCopy>> {
        let mut newest: Option<FoundCopy> = None;
        for (link, join) in self.joins.lock().values() {
            for (drive, identity) in join.drives.iter().filter_map(|drive| Some((drive, drive.identity?))) {
                let Some(&held) = drive.metadata.copies.iter().max_by_key(|copy| copy.end) else { continue };
                if let Some(other) = newest.as_ref().filter(|other| other.cluster != identity.cluster) {
                    let (one, other) = (&join.name, &other.node);
                    bail!(
                        "nodes {one:?} and {other:?} keep the metadata of different clusters; stop the wrong one"
                    );
                }
                if newest.as_ref().is_none_or(|other| (other.held.end, other.held.id) < (held.end, held.id)) {
                    let (node, link) = (join.name.clone(), link.clone());
                    newest =
                        Some(FoundCopy { cluster: identity.cluster, node, drive: identity.uuid, link, held });
                }
            }
        }
        Ok(newest)
    }

    pub(super) fn testimony(&self, cluster: ClusterId) -> Testimony {
        let mut testimony = Testimony::default();
        for (_, join) in self.joins.lock().values() {
            let belongs =
                |drive: &&JoiningDrive| drive.identity.is_some_and(|identity| identity.cluster == cluster);
            testimony.drives.extend(join.drives.iter().filter(belongs).cloned());
            testimony.answered.insert(join.name.clone());
            if join.drives.iter().any(|drive| belongs(&drive)) {
                testimony.nodes.insert(join.name.clone());
            }
        }
        testimony
    }
}

impl Testimony {
    pub fn newest_notice(&self) -> Option<&CopyNotice> {
        self.drives
            .iter()
            .filter_map(|drive| drive.metadata.notice.as_ref())
            .max_by_key(|notice| notice.issued)
    }

    /// Gives the node of the copy that was current in the end, if no drive has shown that copy.
    pub fn missing_copy(&self) -> Option<&str> {
        let current = self.newest_notice()?.current.as_ref()?;
        let mut copies = self.drives.iter().flat_map(|drive| drive.metadata.copies.iter());
        copies.all(|copy| copy.id != current.id).then_some(&current.node)
    }
}
