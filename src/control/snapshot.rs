//! Messages and reports about snapshots.

use bytes::Bytes;

use crate::xdr::xdr_struct;

xdr_struct! {
    pub struct SnapshotQuery(pub Bytes);
}
