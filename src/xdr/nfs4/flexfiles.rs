//! The bodies of the flexible-files layout type (RFC 8435).

use super::{DeviceId, FileHandle, LayoutErrorArgs, NetAddress, StateId};
use crate::{List, xdr_struct};

/// The most mirrors in a layout. Linux cannot write to more.
pub const MIRRORS_MAX: usize = 16;
pub const STRIPE_WIDTH_MAX: usize = 256;
pub const DEVICE_ADDRESSES_MAX: usize = 16;
/// The most versions of a device: NFSv3, 4.0, 4.1 and 4.2.
pub const DEVICE_VERSIONS_MAX: usize = 4;
/// The most error reports in a LAYOUTRETURN: more than fit the page that Linux encodes its body in.
pub const ERROR_REPORTS_MAX: usize = 256;

xdr_flags! {
    pub struct FlexFlags {
        const NO_LAYOUTCOMMIT = 0x1;
        const NO_IO_THRU_MDS = 0x2;
        const NO_READ_IO = 0x4;
        const WRITE_ONE_MIRROR = 0x8;
    }
}

xdr_struct! {
    /// `ff_layout4`.
    pub struct FlexLayout {
        pub stripe_unit: u64,
        pub mirrors: List<FlexMirror, MIRRORS_MAX>,
        pub flags: FlexFlags,
        pub stats_interval_seconds: u32,
    }

    pub struct FlexMirror(pub List<FlexDataServer, STRIPE_WIDTH_MAX>);

    pub struct FlexDataServer {
        pub device: DeviceId,
        pub efficiency: u32,
        pub stateid: StateId,
        /// A file handle for each of the device's versions.
        pub handles: List<FileHandle, DEVICE_VERSIONS_MAX>,
        pub user: String,
        pub group: String,
    }

    /// `ff_device_addr4`.
    pub struct FlexDevice {
        pub addresses: List<NetAddress, DEVICE_ADDRESSES_MAX>,
        pub versions: List<FlexDeviceVersion, DEVICE_VERSIONS_MAX>,
    }

    pub struct FlexDeviceVersion {
        pub version: u32,
        pub minor_version: u32,
        pub read_bytes_max: u32,
        pub write_bytes_max: u32,
        pub tightly_coupled: bool,
    }

    /// The start of `ff_layoutreturn4`. A list of statistics follows it.
    pub struct FlexReturn {
        pub errors: List<LayoutErrorArgs, ERROR_REPORTS_MAX>,
    }
}
