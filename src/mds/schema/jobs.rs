//! The records with which background jobs go on after a restart.

use fanfs_layout::{FileId, ObjectId, Timestamp};
use fanfs_xdr::{xdr_struct, xdr_union};

use super::inode::Cookie;

xdr_struct! {
    /// A directory, and how far it has been listed.
    #[derive(Copy)]
    pub struct Bookmark {
        pub directory: FileId,
        pub after: Cookie,
    }

    /// A file that is to be reviewed at some time.
    #[derive(Copy)]
    pub struct Due {
        pub at: Timestamp,
        pub file: FileId,
    }

    #[derive(Copy)]
    pub struct Snapshot {
        pub top: FileId,
        pub taken_at: Timestamp,
    }

}

impl Bookmark {
    pub fn start_of(directory: FileId) -> Self {
        Self { directory, after: Cookie::default() }
    }
}

xdr_union! {
    /// How far the correction of the space that release 0.1.0 stored has come.
    #[derive(Copy)]
    pub enum RecountStage {
        /// `needs_files` is set once an object has changed whose files are not known, because it is or was shared.
        Objects { after: ObjectId, needs_files: bool } = 0,
        Files { after: FileId } = 1,
        Done = 2,
    }
}
