//! What `fanfs backup` asks for and gets. The pages are also what its file holds.

use bytes::Bytes;
use fanfs_layout::Timestamp;
use fanfs_xdr::{List, xdr_struct, xdr_union};

const PAGE_CHANGES_MAX: usize = 1 << 17;

xdr_struct! {
    /// Asks for the next page of a backup.
    #[derive(Copy)]
    pub struct Backup {
        /// Names the backup. It is drawn at random, so that two backups cannot take each other's pages.
        pub id: u64,
        pub is_first: bool,
    }

    pub struct RowChange {
        pub key: Bytes,
        /// The row's value. `None` deletes a row of an earlier page.
        pub value: Option<Bytes>,
    }

    pub struct BackupPage {
        /// The store's format version.
        pub format: u32,
        pub taken_at: Timestamp,
        pub changes: List<RowChange, PAGE_CHANGES_MAX>,
        pub is_last: bool,
    }
}

xdr_union! {
    pub enum BackupReply {
        Page(BackupPage) = 0,
        Failed { reason: String } = 1,
    }
}
