//! Messages and reports about policies.

use bytes::Bytes;

use crate::xdr::xdr_struct;

xdr_struct! {
    pub struct PolicyQuery(pub Bytes);

    /// The objects that clients have read on a data server lately. The drive is the one that their handle named.
    pub struct Reads(pub Bytes);
}
