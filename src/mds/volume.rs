//! The volume's identity, and the counters from which its ids come.

use super::error::FsError;
use super::namespace;
use super::tables::{Table, Tables};
use crate::layout::{ClusterId, FileId, ObjectId, Term, Timestamp, VolumeId};
use crate::xdr::xdr_struct;

pub const ROOT: FileId = VolumeId::ROOT.file(1);

xdr_struct! {
    pub struct Volume {
        pub cluster: ClusterId,
        /// Signs file handles. It is not the cluster secret, so that handles outlive a change of that.
        pub handle_key: [u8; 32],
        pub term: Term,
        /// The longest lease that a client with state may still be counting on.
        pub lease_seconds: u32,
    }

    #[derive(Default)]
    pub struct Counters {
        last_file: u64,
        last_object: u64,
        pub files: u64,
    }
}

impl Volume {
    /// Begins a new term, in a new volume if the store is empty.
    pub fn begin_term(tables: &mut Tables, lease_seconds: u32, now: Timestamp) -> Result<Self, FsError> {
        let volume = match tables.get::<Self>(&Table::Volume.key())? {
            Some(known) => Self {
                term: Term(known.term.0 + 1),
                lease_seconds: lease_seconds.max(known.lease_seconds),
                ..known
            },
            None => {
                namespace::make_root(tables, now)?;
                Self {
                    cluster: ClusterId(rand::random()),
                    handle_key: rand::random(),
                    term: Term(1),
                    lease_seconds,
                }
            }
        };
        tables.put(&Table::Volume.key(), &volume);
        Ok(volume)
    }

    /// Grace is over, so every client has learnt this term's lease.
    pub fn settle_lease(tables: &mut Tables, lease_seconds: u32) -> Result<(), FsError> {
        let volume: Self = tables.get(&Table::Volume.key())?.ok_or(FsError::Io)?;
        tables.put(&Table::Volume.key(), &Self { lease_seconds, ..volume });
        Ok(())
    }
}

impl Tables {
    pub fn counters(&mut self) -> Result<Counters, FsError> {
        Ok(self.get(&Table::Counters.key())?.unwrap_or_default())
    }

    fn count(&mut self, change: impl FnOnce(&mut Counters)) -> Result<Counters, FsError> {
        let mut counters = self.counters()?;
        change(&mut counters);
        self.put(&Table::Counters.key(), &counters);
        Ok(counters)
    }

    pub fn new_file_id(&mut self) -> Result<FileId, FsError> {
        let counters = self.count(|counters| {
            counters.last_file += 1;
            counters.files += 1;
        })?;
        Ok(VolumeId::ROOT.file(counters.last_file))
    }

    pub fn retire_file_id(&mut self) -> Result<(), FsError> {
        self.count(|counters| counters.files = counters.files.saturating_sub(1)).map(drop)
    }

    pub fn new_object_id(&mut self) -> Result<ObjectId, FsError> {
        Ok(VolumeId::ROOT.object(self.count(|counters| counters.last_object += 1)?.last_object))
    }
}
