//! The records of directories' totals and quotas.

use fanfs_control::quota::Limits;
use fanfs_layout::FileId;
use fanfs_xdr::{List, xdr_struct};

use super::inode::Inode;

/// The most quotas that one file counts in. A file's row with this many still fits a value of the store.
pub const QUOTAS_PER_FILE_MAX: usize = 4096;

pub type QuotaIds = List<FileId, QUOTAS_PER_FILE_MAX>;

xdr_struct! {
    /// Sums wrap, so that this can be a difference too.
    #[derive(Copy, Default)]
    pub struct Totals {
        pub bytes: u64,
        pub files: u64,
    }

    #[derive(Copy, Default)]
    pub struct Account {
        /// The bytes of the directory's own files, and what its subdirectories have passed on.
        pub gathered: Totals,
        /// What its parent has of it.
        pub passed: Totals,
    }

    #[derive(Copy)]
    pub struct Quota {
        pub directory: FileId,
        pub limits: Limits,
    }

    /// How a file with hard links stands to one quota.
    #[derive(Copy)]
    pub struct LinkShare {
        pub quota: FileId,
        /// How many of the file's names lie under the quota, without the one in its inode.
        pub names: u32,
        pub is_charged: bool,
    }

    #[derive(Default)]
    pub struct LinkedFile {
        /// How many of the file's bytes each charged quota has.
        pub bytes: u64,
        pub shares: List<LinkShare, QUOTAS_PER_FILE_MAX>,
    }
}

impl Totals {
    pub const MAX: Self = Self { bytes: u64::MAX, files: u64::MAX };

    pub fn of_bytes(bytes: u64) -> Self {
        Self { bytes, files: 0 }
    }

    pub fn of_files(files: u64) -> Self {
        Self { bytes: 0, files }
    }

    pub fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self { bytes: how(self.bytes, other.bytes), files: how(self.files, other.files) }
    }

    /// Gives a difference without the parts that are negative.
    pub fn growth(self) -> Self {
        self.combine(self, |difference, _| difference.cast_signed().max(0).cast_unsigned())
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_sub)
    }

    pub fn covers(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.files >= other.files
    }
}

impl Account {
    /// Gives the directory's totals, without what unsettled directories below have yet to pass on.
    pub fn totals(&self, directory: &Inode) -> Totals {
        self.gathered.plus(Totals::of_files(directory.directory().map_or(0, |body| body.entries)))
    }
}

impl Quota {
    pub fn limit(&self) -> Totals {
        Totals { bytes: self.limits.bytes.unwrap_or(u64::MAX), files: self.limits.files.unwrap_or(u64::MAX) }
    }
}
