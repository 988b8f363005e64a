//! Messages and reports about clients and what they do.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::xdr::xdr_union;

xdr_union! {
    pub enum ActivityQuery {
        /// How much of this path exists?
        Path(Bytes) = 0,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathReport {
    /// The file system's id, as Linux prints that of a mount.
    pub volume: String,
    pub found_names: usize,
    pub missing_names: usize,
}
