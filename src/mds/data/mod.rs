//! Files' bytes, as the metadata server sees them: segments, the handles to them, and what the data
//! servers know about their sizes.
//!
//! A segment's object is open from the commit that first grants writing until it is sealed. While it is, the
//! head of its chain is the authority on its length and on when it was last written, and [`refresh`] asks.
//! Every other change is an intent; no handle is given out for a copy that has yet to answer one. A writer that meets
//! the intent's fence is not disturbed: its data server asks for a [`redirect`].

mod activity;
mod adopt;
mod copy;
mod dependents;
mod duplicate;
mod errand;
mod grant;
mod holes;
mod ledger;
mod object;
mod proxy;
mod redirect;
mod refresh;
mod remote;
mod replicas;
mod resize;
mod seal;
mod segment;
mod share;
mod unshare;
mod wishes;
mod writing;

pub use activity::Activities;
pub use copy::Transfer;
pub use dependents::{Dependent, SourceFile};
pub use grant::{Access, Grant, Route};
pub use ledger::{Cached, Expiry, object_key};
pub use object::{Answer, Home, Object, Phase, Replica, Standing};
pub use proxy::Proxy;
pub use remote::{Remote, Site};
pub use segment::{Segment, SegmentRow, segment_key};
pub use unshare::PrivateCopies;
pub use wishes::{Cause, Coverage, Place, Wish};
