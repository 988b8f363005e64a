//! Messages and reports about quotas and what folders hold.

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
    /// `List` is answered with a [`QuotaList`], and the others with a [`FolderReport`].
    pub enum QuotaQuery {
        /// A limit that is not given stays as it is.
        Set { path: Bytes, limits: Limits } = 0,
        List = 1,
        Remove(Bytes) = 2,
        Usage(Bytes) = 3,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderReport {
    pub path: String,
    /// The space of one copy of every file below it.
    pub bytes: u64,
    /// The names below it, of any kind.
    pub files: u64,
    /// Its own quota.
    pub bytes_limit: Option<u64>,
    pub files_limit: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaList {
    pub quotas: Vec<FolderReport>,
}
