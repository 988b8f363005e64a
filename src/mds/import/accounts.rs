//! The endpoint, region and keys by which a command's bucket is reached.
//!
//! An imported bucket's account is a row of its own, and no part of its files' records. So a new one holds for all
//! of them at once, in snapshots too, and changes none.

use fanfs_control::import::Outside;
use fanfs_control::{Account, Bucket, Location, Original, RemoteCopy, Source};
use fanfs_xdr::Encoder;

use crate::core::Core;
use crate::data::Object;
use crate::error::FsError;
use crate::tables::{Key, Table};

/// Another server's bucket of the same name has another account. A file's record names its endpoint, so a snapshot
/// keeps its account when a later run goes to a new one.
fn account_key(bucket: &Bucket) -> Key {
    let mut parts = Encoder::of(&bucket.server());
    parts.put(&bucket.url.trim_end_matches('/').to_owned());
    Table::Import.key().bytes(b"a").bytes(blake3::hash(&parts.into_bytes()).as_bytes())
}

impl Core {
    /// Gives a bucket what the command leaves open: as in the import `known`, as in another import of the same
    /// prefix, as for a configured bucket of the same name, or else the default.
    pub(super) fn completed(&mut self, outside: Outside, known: Option<&Source>) -> Result<Source, FsError> {
        let imported = match known {
            Some(Source::Prefix(known)) => Some(self.with_account(known)?),
            _ => None,
        };
        // All imports of one prefix share the row, so a second one must not clear it by giving no account.
        let stored =
            match outside.clone().completed(imported.iter().chain(self.mover.remotes.buckets.values())) {
                Source::Prefix(bucket) => {
                    Some(self.with_account(&bucket)?).filter(|it| it.account != Account::default())
                }
                Source::Directory(_) => None,
            };
        Ok(outside.completed(stored.iter().chain(&imported).chain(self.mover.remotes.buckets.values())))
    }

    /// Stores the account of a source that has passed its check.
    pub(super) fn remember_account(&mut self, source: &Source) {
        match source {
            Source::Prefix(bucket) if bucket.account == Account::default() => {
                self.tables.delete(&account_key(bucket))
            }
            Source::Prefix(bucket) => self.tables.put(&account_key(bucket), &bucket.account),
            Source::Directory(_) => {}
        }
    }

    fn with_account(&mut self, bucket: &Bucket) -> Result<Bucket, FsError> {
        Ok(Bucket { account: self.tables.get(&account_key(bucket))?.unwrap_or_default(), ..bucket.clone() })
    }

    /// An object's remote copy, with all that a data server needs to reach it.
    pub fn reachable_copy(&mut self, object: &Object) -> Result<Option<RemoteCopy>, FsError> {
        let mut copy = self.remote_copy(object);
        if let Some(Location::Imported(Original { source: Source::Prefix(bucket), .. })) =
            copy.as_mut().map(|copy| &mut copy.location)
        {
            *bucket = self.with_account(bucket)?;
        }
        if let Some((copy, original)) = copy.as_mut().zip(object.original()) {
            copy.mount_evidence = self.mount_evidence(original)?;
        }
        Ok(copy)
    }
}
