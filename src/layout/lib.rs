//! Pure rules about where bytes live: ids, the segment grid, signed handles, placement and ACL entries.
//! No I/O, no clock.

mod acl;
#[cfg(test)]
mod fuzz;
mod grid;
mod handle;
mod ids;
mod path;
mod placement;
mod policy;
mod secret;
mod tier;

pub use acl::{ACL_ENTRIES_MAX, AclEntry, Effect, Inheritance, Permission, Principal};
pub use grid::{FILE_SIZE_MAX, SegmentIndex, Stripe};
pub use handle::{DataHandle, Followers, HandleKey, Rights};
pub use ids::{ClusterId, DriveId, Epoch, FileId, ObjectId, Term, Timestamp, VolumeId, WriterId};
pub use path::NamespacePath;
pub use placement::{Candidate, Draw, place, scatter};
pub use policy::{
    CHOICES_MAX, FileFacts, Filter, Patterns, RULES_MAX, Rule, Ruling, Settings, Subject, split_tags,
};
pub use secret::{Secret, SecretChange};
pub use tier::{COPIES_MAX, Destination, Placement, Tier};
