//! Messages and reports about importing and exporting.

use bytes::Bytes;

use crate::xdr::xdr_struct;

xdr_struct! {
    pub struct ImportQuery(pub Bytes);

    /// Asks a data server for a page of a source's entries.
    pub struct Scan(pub Bytes);

    pub struct ScanReply(pub Bytes);
}
