//! What a data server needs to reach a remote copy.
//!
//! An imported bucket's account is a row of its own, and no part of its files' records. So a new one holds for all
//! of them at once, in snapshots too, and changes none.

use fanfs_control::{Bucket, Location, Original, RemoteCopy, Source};

use super::mounts::mount_evidence;
use crate::error::FsError;
use crate::fs::Tx;
use crate::schema::{IMPORTS, Object, bucket_account};
use crate::txn::Txn;

pub fn has_imports(txn: &mut Txn) -> Result<bool, FsError> {
    Ok(!txn.scan_values(&IMPORTS.all(), 1)?.is_empty())
}

/// Gives an imported bucket with the account that is stored for it.
pub fn with_account(txn: &mut Txn, bucket: &Bucket) -> Result<Bucket, FsError> {
    Ok(Bucket { account: txn.get(&bucket_account(bucket))?.unwrap_or_default(), ..bucket.clone() })
}

/// Gives an object's remote copy, with all that a data server needs to reach it.
pub fn reachable_copy(tx: &mut Tx, object: &Object) -> Result<Option<RemoteCopy>, FsError> {
    let Some(mut copy) = tx.fs().objects().remotes().copy_of(object) else { return Ok(None) };
    if let Location::Imported(Original { source: Source::Prefix(bucket), .. }) = &mut copy.location {
        *bucket = with_account(tx, bucket)?;
    }
    if let Some(original) = object.original() {
        copy.mount_evidence = mount_evidence(tx, original)?;
    }
    Ok(Some(copy))
}
