//! Files' bytes, as the metadata server sees them: segments, the handles to them, and what the data
//! servers know about their sizes.
//!
//! A segment is open from the commit that first grants writing until it is sealed. While it is, its
//! drive is the authority on its length and on when it was last written, and [`refresh`] asks. Every
//! other change to an object is an intent; no handle is given out for a segment that has one pending.

mod activity;
mod copy;
mod errand;
mod grant;
mod holes;
mod proxy;
mod refresh;
mod resize;
mod seal;
mod segment;
mod share;
mod unshare;

pub use activity::Activities;
pub use copy::Transfer;
pub use grant::{Access, Grant};
pub use proxy::Proxy;
pub use unshare::PrivateCopies;
