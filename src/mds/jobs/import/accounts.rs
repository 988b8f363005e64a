//! The endpoint, region and keys by which a command's bucket is reached.
//!
//! An imported bucket's account is a row of its own, and no part of its files' records. So a new one holds for all
//! of them at once, in snapshots too, and changes none.

use fanfs_control::import::Outside;
use fanfs_control::{Account, Source};

use crate::error::FsError;
use crate::fs::Tx;
use crate::jobs::mover::with_account;
use crate::schema::bucket_account;
use crate::txn::Txn;

/// Gives a bucket what the command leaves open: as in the import `known`, as in another import of the same
/// prefix, as for a configured bucket of the same name, or else the default.
pub fn completed(tx: &mut Tx, outside: Outside, known: Option<&Source>) -> Result<Source, FsError> {
    let configured = tx.fs().objects().remotes().buckets().clone();
    let imported = match known {
        Some(Source::Prefix(known)) => Some(with_account(tx, known)?),
        _ => None,
    };
    // All imports of one prefix share the row, so a second one must not clear it by giving no account.
    let stored = match outside.clone().completed(imported.iter().chain(configured.values())) {
        Source::Prefix(bucket) => {
            Some(with_account(tx, &bucket)?).filter(|it| it.account != Account::default())
        }
        Source::Directory(_) => None,
    };
    Ok(outside.completed(stored.iter().chain(&imported).chain(configured.values())))
}

/// Stores the account of a source that has passed its check.
pub fn remember_account(txn: &mut Txn, source: &Source) {
    if let Source::Prefix(bucket) = source {
        txn.set(&bucket_account(bucket), Some(&bucket.account).filter(|&it| *it != Account::default()));
    }
}
