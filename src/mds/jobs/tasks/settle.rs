//! Setting going what one file needs before `wait` or `stage` can end, and telling what it still lacks.

use std::collections::BTreeSet;
use std::sync::Arc;

use fanfs_layout::{DriveId, FileId, ObjectId};

use crate::cluster::ClusterView;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::{Segment, has_durable_copies, segments, serving_replicas};
use crate::schema::{Inode, Object, Phase, Priority};
use crate::state::Use;

/// What the objects that need no more waiting rely on.
#[derive(Default)]
pub(super) struct Settled {
    /// The drives whose copies have been counted.
    pub drives: BTreeSet<DriveId>,
    /// The imported sources that hold data of the files, by their addresses.
    pub sources: BTreeSet<Vec<u8>>,
    pub has_lost: bool,
}

/// How a file's objects stand.
pub(super) struct Standing {
    pub settled: Settled,
    /// The objects that have yet to be waited for.
    pub awaited: Vec<Arc<Object>>,
}

impl Settled {
    pub fn add(&mut self, other: Self) {
        self.drives.extend(other.drives);
        self.sources.extend(other.sources);
        self.has_lost |= other.has_lost;
    }
}

/// Begins to seal the file unless it is open for writing, and says which. Waits while that cannot be told.
pub(super) fn seal_unless_written(tx: &mut Tx, file: FileId) -> Result<bool, FsError> {
    tx.state().clear_delegations(None, file, Use::Read)?;
    if tx.fs().state().grace().lasts() {
        return Err(FsError::Wait);
    } else if tx.state().may_be_written(file)? {
        return Ok(false);
    }
    tx.objects().seal(file).map(|_| true)
}

/// Sets going what the file needs, so that the round trips and moves of many files overlap. Says whether it could.
pub(super) fn begin_settling(tx: &mut Tx, inode: &Inode) -> Result<bool, FsError> {
    match seal_unless_written(tx, inode.id) {
        Ok(true) => return Ok(true),
        Ok(false) => {}
        Err(error) => return error.unless_wait().map(|()| false),
    }
    // The mover leaves these alone while they are open. Their writers are redirected.
    for Segment { object, .. } in segments(tx, inode)? {
        if object.phase == Phase::Open && object.is_undrained {
            tx.objects().seal_object(object.id)?;
        }
    }
    Ok(true)
}

/// Says whether one of the object's durable copies cannot be read now.
fn lacks_a_copy(object: &Object, cluster: &ClusterView) -> bool {
    let serving = serving_replicas(object, cluster);
    object.durable_drives().iter().any(|drive| !serving.contains(drive))
}

/// Says whether the mover owes the object nothing that is waited for. Those after `newest` came during the wait.
pub(super) fn is_placed(tx: &mut Tx, object: &Object, newest: ObjectId) -> Result<bool, FsError> {
    if object.id > newest {
        // It may be the private copy of an older one, and then holds older bytes.
        Ok(!object.priority.is_some_and(Priority::is_short))
    } else if object.phase == Phase::Open
        || !object.was_shared && tx.state().may_be_written(object.owner.file)?
    {
        Ok(has_durable_copies(object, &tx.cluster()))
    } else {
        Ok(!object.priority.is_some_and(Priority::is_awaited))
    }
}

pub(super) fn standing_of(tx: &mut Tx, file: FileId, newest: ObjectId) -> Result<Standing, FsError> {
    let (inode, mut settled, mut awaited) = (tx.inode(file)?, Settled::default(), Vec::new());
    for Segment { object, .. } in segments(tx, &inode)? {
        if object.id > newest && object.is_undrained {
            continue;
        } else if object.priority == Some(Priority::Lost) {
            settled.has_lost = true;
        } else if is_placed(tx, &object, newest)?
            && object.phase != Phase::Sealing
            && !lacks_a_copy(&object, &tx.cluster())
        {
            settled.drives.extend(object.durable_drives());
            settled.sources.extend(object.original().map(|original| original.source.address().to_vec()));
        } else {
            awaited.push(object);
        }
    }
    Ok(Standing { settled, awaited })
}
