//! The endpoint, region and keys by which a command's bucket is reached.
//!
//! An imported bucket's account is a row of its own, and no part of its files' records. So a new one holds for all
//! of them at once, in snapshots too, and changes none.

use crate::control::import::Outside;
use crate::control::{Account, Bucket, Location, Original, RemoteCopy, Source};
use crate::mds::core::Core;
use crate::mds::data::Object;
use crate::mds::error::FsError;
use crate::mds::tables::{Key, Table};

fn account_key(bucket: &Bucket) -> Key {
    Table::Import.key().bytes(b"a").bytes(bucket.url.trim_end_matches('/').as_bytes())
}

impl Account {
    /// This account, with what it leaves open from `other`. A profile and a file go together.
    fn or(self, other: &Self) -> Self {
        let region = self.region.clone().or(other.region.clone());
        let has_keys = self.profile.is_some() || self.credentials_file.is_some();
        Self { region, ..if has_keys { self } else { other.clone() } }
    }
}

impl Core {
    /// Gives a bucket what the command leaves open: as in the import `known`, as for a configured bucket of the same
    /// name, or else the default.
    pub(super) fn completed(&mut self, outside: Outside, known: Option<&Source>) -> Result<Source, FsError> {
        let Source::Prefix(mut bucket) = outside.place else { return Ok(outside.place) };
        let mut namesakes = Vec::new();
        if let Some(Source::Prefix(known)) = known {
            namesakes.push(self.with_account(known)?);
        }
        namesakes.extend(self.mover.remotes.buckets.values().cloned());
        namesakes.retain(|other| other.name() == bucket.name());
        let is_given = bucket.endpoint.is_some();
        if !is_given {
            bucket.endpoint =
                namesakes.first().and_then(|it| it.endpoint.clone()).or(outside.default_endpoint);
        }
        // Another server's bucket of that name is another bucket.
        let server =
            |bucket: &Bucket| bucket.endpoint.as_ref().map(|url| url.trim_end_matches('/').to_owned());
        if let Some(same) = namesakes.iter().find(|other| !is_given || server(other) == server(&bucket)) {
            bucket.account = bucket.account.or(&same.account);
        }
        Ok(Source::Prefix(bucket))
    }

    /// Stores the account of a source that has passed its check.
    pub(super) fn remember_account(&mut self, source: &Source) {
        match source {
            Source::Prefix(bucket) if bucket.account == Account::default() => {
                self.tables.delete(&account_key(bucket))
            }
            Source::Prefix(bucket) => self.tables.put(&account_key(bucket), &bucket.account),
            Source::Folder(_) => {}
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
        Ok(copy)
    }
}
