//! An object's copy outside the drives: in a bucket, or in the source that it was imported from.

use crate::control::Original;
use crate::layout::{DriveId, Epoch, Tier};
use crate::xdr::{xdr_struct, xdr_union};

xdr_union! {
    pub enum Site {
        /// The epoch tells one upload's key from another's.
        Bucket { name: Tier, epoch: Epoch } = 0,
        Source(Original) = 1,
    }
}

xdr_struct! {
    pub struct Remote {
        pub site: Site,
        /// An upload is not, until it has been verified.
        pub is_complete: bool,
        /// The one drive that handles to it name, and so the one to fence.
        pub window: Option<DriveId>,
    }
}

impl Remote {
    pub fn imported(original: Original) -> Self {
        Self { site: Site::Source(original), is_complete: true, window: None }
    }
}
