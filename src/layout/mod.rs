//! Pure rules about where bytes live: ids, the segment grid, signed handles and placement. No I/O, no clock.

mod grid;
mod handle;
mod ids;
mod path;
mod placement;
mod policy;
mod secret;

pub use grid::{FILE_SIZE_MAX, SegmentIndex, Stripe};
pub use handle::{DataHandle, HandleKey, Rights};
pub use ids::{ClusterId, DriveId, Epoch, FileId, ObjectId, Term, Timestamp, VolumeId};
pub use path::NamespacePath;
pub use placement::{Candidate, place};
pub use policy::{Rule, stripe_for};
pub use secret::Secret;
