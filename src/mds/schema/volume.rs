//! The records about the volume as a whole.

use bytes::Bytes;
use fanfs_control::{Lineage, Serial};
use fanfs_layout::{ClusterId, DriveId, Epoch, FileId, Term, Timestamp, VolumeId};
use fanfs_xdr::xdr_struct;

pub const ROOT: FileId = VolumeId::ROOT.file(1);
/// The parent of a tree that is being built or deleted. No inode has this id.
pub const NOWHERE: FileId = FileId(0);

xdr_struct! {
    pub struct Volume {
        pub cluster: ClusterId,
        /// Signs file handles. It is not the cluster secret, so that handles outlive a change of that.
        pub handle_key: [u8; 32],
        pub term: Term,
        /// The longest lease that a client with state may still be counting on.
        pub lease_seconds: u32,
    }

    #[derive(Copy, Default)]
    pub struct Counters {
        pub last_file: u64,
        pub last_object: u64,
        pub files: u64,
    }

    /// While this is in the store, the drives may hold objects that are the only copy of data from after a
    /// backup, and that no row names. Nothing may collect those unless the admin asks.
    pub struct Restored {
        pub backup_taken_at: Timestamp,
        pub restored_at: Timestamp,
        /// Objects that have not changed since an earlier term may differ from their records.
        pub term: Term,
        /// Whether `fsck` has run since the restore. Until `fsck` has compared the records with the drives, the mover
        /// leaves those objects alone: a copy that it would drop or overwrite may have become the only one.
        pub is_checked: bool,
        /// Whether orphans are kept, as they are until an admin has had them deleted.
        pub keeps_orphans: bool,
        pub first_drive: DriveId,
    }

    /// Where a store comes from. `restore` drops this row, and `recover` writes it anew.
    #[derive(Copy)]
    pub struct Origin {
        pub lineage: Lineage,
        /// A drive with a later notice of another lineage has served a store of which this one knows nothing.
        pub knows_until: Serial,
    }

    /// What a change of names or extended attributes gave, for a client that may not have heard it.
    pub struct StoredResult {
        pub session: [u8; 16],
        pub slot: u32,
        pub sequence: u32,
        /// A digest of the client's name and of the verifier of its boot.
        pub incarnation: [u8; 16],
        /// Tells the call from any other with that sequence id.
        pub digest: [u8; 32],
        /// The operation's place in its call.
        pub position: u32,
        pub result: Bytes,
    }

    /// The exports that layouts were last granted under. Those outlive a restart, by its grace period.
    pub struct ExportsInForce {
        pub digest: [u8; 32],
        pub revoked_below: Epoch,
    }
}
