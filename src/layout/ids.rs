//! The names of things that servers tell each other about.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use fanfs_xdr::xdr_struct;

const SERIAL_BITS: u32 = 48;
const EPOCH_COUNTER_BITS: u32 = 40;

xdr_struct! {
    /// Names a cluster. It is drawn at random when a store is made, and ties drives and handles to that store.
    #[derive(Copy)]
    pub struct ClusterId(pub [u8; 16]);

    /// Names a file: a volume in the top 16 bits, and a serial number that is never used again.
    #[derive(Copy, Hash, PartialOrd, Ord)]
    pub struct FileId(pub u64);

    /// Names the bytes of one segment. Built like a [`FileId`].
    #[derive(Copy, Default, Hash, PartialOrd, Ord)]
    pub struct ObjectId(pub u64);

    #[derive(Copy, Hash, PartialOrd, Ord)]
    pub struct DriveId(pub u32);

    /// Names one client's write layout of one file, within a term. It is never 0.
    #[derive(Copy, Hash, PartialOrd, Ord)]
    pub struct WriterId(pub u32);

    /// Counts the starts of a volume's metadata server.
    #[derive(Copy, PartialOrd, Ord, Hash)]
    pub struct Term(pub u32);

    /// Orders the handles and fences of a volume: a term in the top 24 bits, then a counter.
    /// A fence refuses the handles whose epoch is below its own.
    #[derive(Copy, Default, Hash, PartialOrd, Ord)]
    pub struct Epoch(pub u64);

    /// Wall-clock time since 1970, in the form of `nfstime4`.
    #[derive(Copy, Default, PartialOrd, Ord)]
    pub struct Timestamp {
        pub seconds: i64,
        pub nanoseconds: u32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeId(pub u16);

impl VolumeId {
    pub const ROOT: Self = Self(0);

    pub const fn file(self, serial: u64) -> FileId {
        FileId((self.0 as u64) << SERIAL_BITS | serial)
    }

    pub const fn object(self, serial: u64) -> ObjectId {
        ObjectId((self.0 as u64) << SERIAL_BITS | serial)
    }
}

impl ObjectId {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Epoch {
    pub fn first_of(term: Term) -> Self {
        Self(u64::from(term.0) << EPOCH_COUNTER_BITS)
    }

    pub fn term(self) -> Term {
        Term((self.0 >> EPOCH_COUNTER_BITS) as u32)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Timestamp {
    /// Returns this time, or the nanosecond after `earlier` if the clock has not passed that.
    pub fn but_after(self, earlier: Self) -> Self {
        self.max(match earlier.nanoseconds {
            999_999_999.. => Self { seconds: earlier.seconds.saturating_add(1), nanoseconds: 0 },
            nanoseconds => Self { nanoseconds: nanoseconds + 1, ..earlier },
        })
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { seconds: elapsed.as_secs() as i64, nanoseconds: elapsed.subsec_nanos() }
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}
