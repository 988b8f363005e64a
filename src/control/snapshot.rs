//! Messages and reports about snapshots.

use bytes::Bytes;
use fanfs_xdr::xdr_union;
use serde::{Deserialize, Serialize};

xdr_union! {
    /// A request about snapshots. `List` is answered with a [`SnapshotList`], and the others with a [`SnapshotReport`].
    pub enum SnapshotQuery {
        Create { path: Bytes, name: Bytes } = 0,
        List(Option<Bytes>) = 1,
        Delete { path: Bytes, name: Bytes } = 2,
        Clone { path: Bytes, name: Bytes, target: Bytes } = 3,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotReport {
    /// The path of the directory that the snapshot belongs to.
    pub path: String,
    pub name: String,
    /// When the snapshot was taken, in RFC 3339's form and in UTC.
    pub taken_at: String,
    /// The snapshot's size as `fanfs du` counts, so including what it shares.
    pub bytes: u64,
    pub files: u64,
    /// The imported sources that hold some of its data. Only `create` and `clone` find them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotList {
    /// The snapshots by directory, and then oldest first.
    pub snapshots: Vec<SnapshotReport>,
}
