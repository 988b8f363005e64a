//! The version of a record, which is the last byte of its value.
//!
//! An XDR form is a multiple of four bytes long, so a value of such a length has no version. Those are the records
//! of store formats 2 and 3, which have the form of version 1 and get the byte when they are next written. To change
//! a record, raise its table's version and give the table an [`Upgrade`].

use std::cell::RefCell;
use std::fmt::Debug;

use bytes::Bytes;
use fanfs_xdr::{Encoder, Xdr};

/// Turns the XDR form of a record of the given older version into that of the present one.
pub type Upgrade = fn(u8, Bytes) -> Result<Bytes, RecordError>;

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("it has version {0}, which a newer fanfs has written")]
    Newer(u8),
    #[error("it has version {0}, which no fanfs has written")]
    Unknown(u8),
    #[error("{0}")]
    Garbled(String),
}

/// The version that a table's records are written in, and the way to read older ones.
#[derive(Clone, Copy)]
pub struct Versioning {
    pub version: u8,
    pub upgrade: Upgrade,
}

impl Versioning {
    pub const FIRST: Self = Self { version: 1, upgrade: |version, _| Err(RecordError::Unknown(version)) };

    /// The value has an allocation of its own size, since the store keeps it until the commit.
    pub fn encode(self, record: &impl Xdr) -> Bytes {
        thread_local!(static SCRATCH: RefCell<Encoder> = RefCell::default());
        SCRATCH.with_borrow_mut(|encoder| {
            encoder.clear();
            let mut value = Vec::with_capacity(encoder.put(record).len() + 1);
            for slice in encoder.slices() {
                value.extend_from_slice(slice);
            }
            value.push(self.version);
            value.into()
        })
    }

    pub fn decode<V: Xdr>(self, mut value: Bytes) -> Result<V, RecordError> {
        let has_version = value.len() % 4 == 1;
        let version = if has_version { value[value.len() - 1] } else { Self::FIRST.version };
        if version > self.version {
            return Err(RecordError::Newer(version));
        }
        if version < self.version {
            value.truncate(value.len() - usize::from(has_version));
            value = (self.upgrade)(version, value)?;
        }
        // Cutting the version off would cost an allocation, and no field can begin in that one byte.
        V::from_bytes(value).map_err(|cause| RecordError::Garbled(cause.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Version 2 has a second number, which is 7 for older records.
    const SECOND: Versioning =
        Versioning { version: 2, upgrade: |_, old| Ok([&old[..], &7u32.to_be_bytes()].concat().into()) };

    #[test]
    fn a_record_without_a_version_is_read_as_the_first() {
        assert_eq!(Versioning::FIRST.decode::<u32>(5u32.to_bytes()).unwrap(), 5);
        assert_eq!(Versioning::FIRST.encode(&5u32)[..], [0, 0, 0, 5, 1]);
    }

    #[test]
    fn older_records_are_upgraded() {
        for old in [5u32.to_bytes(), Versioning::FIRST.encode(&5u32)] {
            assert_eq!(SECOND.decode::<u64>(old).unwrap(), 5 << 32 | 7);
        }
        assert_eq!(SECOND.decode::<u64>(SECOND.encode(&9u64)).unwrap(), 9);
    }

    #[test]
    fn a_newer_record_is_refused_by_name() {
        let refusal = Versioning::FIRST.decode::<u64>(SECOND.encode(&9u64)).unwrap_err();
        assert_eq!(refusal.to_string(), "it has version 2, which a newer fanfs has written");
    }
}
