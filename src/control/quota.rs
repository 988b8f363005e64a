//! Messages and reports about quotas and what directories hold.

use bytes::Bytes;
use fanfs_xdr::{xdr_struct, xdr_union};
use serde::{Deserialize, Serialize};

xdr_struct! {
    #[derive(Copy, Default)]
    pub struct Limits {
        pub bytes: Option<u64>,
        pub files: Option<u64>,
    }
}

xdr_union! {
    /// A request about quotas. `List` is answered with a [`QuotaList`], and the others with a [`DirectoryReport`].
    pub enum QuotaQuery {
        /// Sets a directory's limits. A limit that is not given stays as it is.
        Set { path: Bytes, limits: Limits } = 0,
        List = 1,
        Remove(Bytes) = 2,
        Usage(Bytes) = 3,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryReport {
    pub path: String,
    /// The space of one replica of every file below the directory.
    pub bytes: u64,
    /// The number of names below the directory, of any kind.
    pub files: u64,
    /// The limit of the directory's own quota.
    pub bytes_limit: Option<u64>,
    pub files_limit: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaList {
    pub quotas: Vec<DirectoryReport>,
}
