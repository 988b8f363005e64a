//! Messages and reports about clients and what they do.

use bytes::Bytes;

use crate::xdr::xdr_struct;

xdr_struct! {
    pub struct ActivityQuery(pub Bytes);
}
