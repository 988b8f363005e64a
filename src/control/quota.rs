//! Messages and reports about quotas.

use bytes::Bytes;

use crate::xdr::xdr_struct;

xdr_struct! {
    pub struct QuotaQuery(pub Bytes);
}
