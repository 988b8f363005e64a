//! The record of a drive, and the fences on it.

use fanfs_control::DriveUuid;
use fanfs_layout::{DriveId, Epoch, Tier};
use fanfs_xdr::{xdr_enum, xdr_struct};

xdr_enum! {
    /// What an admin wants of a drive.
    pub enum AdminState {
        Active = 0,
        /// The drive is new or back, and is owed its share of the data.
        Filling = 1,
        Draining = 2,
        /// The record stays, so that the drive is known if it turns up again.
        Removed = 3,
    }
}

xdr_struct! {
    pub struct DriveRecord {
        pub id: DriveId,
        pub uuid: DriveUuid,
        pub node: String,
        pub path: String,
        pub failure_domain: String,
        pub tier: Tier,
        pub admin_state: AdminState,
        /// The drive's replicas no longer count, and are made anew.
        pub is_given_up: bool,
        /// The priorities of the drive's objects may be out of date.
        pub needs_rescan: bool,
    }

    /// An intent that someone waits to see in force.
    #[derive(Copy)]
    pub struct Fence {
        pub drive: DriveId,
        pub epoch: Epoch,
    }

}
