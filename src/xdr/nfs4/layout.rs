//! Layouts and devices of any type (RFC 8881 section 12, RFC 7862 sections 15.6 and 15.7).

use bytes::Bytes;

use super::{Bitmap, DeviceId, StateId, Time};
use crate::{List, xdr_enum, xdr_struct, xdr_union};

pub const LAYOUTS_MAX: usize = 64;
pub const DEVICE_ERRORS_MAX: usize = 64;

/// NOTIFY_DEVICEID4_CHANGE and NOTIFY_DEVICEID4_DELETE.
pub const NOTIFY_DEVICE_CHANGE_AND_DELETE: Bitmap = Bitmap::from_bits(1 << 1 | 1 << 2);

impl LayoutType {
    pub const FLEX_FILES: Self = Self(4);
}

xdr_enum! {
    pub enum IoMode {
        Read = 1,
        ReadWrite = 2,
        Any = 3,
    }
}

xdr_union! {
    pub enum LayoutReturn {
        File { offset: u64, length: u64, stateid: StateId, body: Bytes } = 1,
        Fsid = 2,
        All = 3,
    }
}

xdr_struct! {
    /// The type of a layout. It is no enum, as an unknown type is well-formed and earns UNKNOWN_LAYOUTTYPE.
    #[derive(Copy)]
    pub struct LayoutType(pub u32);

    /// A layout, a device address or an update, encoded as its layout type defines.
    pub struct LayoutBody {
        pub layout_type: LayoutType,
        pub body: Bytes,
    }

    pub struct Layout {
        pub offset: u64,
        pub length: u64,
        pub io_mode: IoMode,
        pub content: LayoutBody,
    }

    pub struct LayoutGetArgs {
        pub signal_available: bool,
        pub layout_type: LayoutType,
        pub io_mode: IoMode,
        pub offset: u64,
        pub length: u64,
        pub length_min: u64,
        pub stateid: StateId,
        pub reply_bytes_max: u32,
    }

    pub struct LayoutGetOk {
        pub return_on_close: bool,
        pub stateid: StateId,
        pub layouts: List<Layout, LAYOUTS_MAX>,
    }

    pub struct LayoutCommitArgs {
        pub offset: u64,
        pub length: u64,
        pub reclaim: bool,
        pub stateid: StateId,
        pub last_write_offset: Option<u64>,
        pub time_modify: Option<Time>,
        pub update: LayoutBody,
    }

    pub struct LayoutCommitOk {
        pub new_size: Option<u64>,
    }

    pub struct LayoutReturnArgs {
        pub reclaim: bool,
        pub layout_type: LayoutType,
        pub io_mode: IoMode,
        pub what: LayoutReturn,
    }

    /// The layout's stateid, if some of it is still held.
    pub struct LayoutReturnOk(pub Option<StateId>);

    pub struct GetDeviceInfoArgs {
        pub device: DeviceId,
        pub layout_type: LayoutType,
        pub reply_bytes_max: u32,
        pub notifications: Bitmap,
    }

    pub struct GetDeviceInfoOk {
        pub address: LayoutBody,
        pub notifications: Bitmap,
    }

    /// What follows the status TOOSMALL of GETDEVICEINFO.
    pub struct GetDeviceInfoTooSmall {
        pub reply_bytes_min: u32,
    }

    /// An error of a data server. Its fields are plain numbers, as a client may pass on an NFSv3 status that NFSv4
    /// lacks.
    pub struct DeviceError {
        pub device: DeviceId,
        pub status: u32,
        pub opcode: u32,
    }

    /// The arguments of LAYOUTERROR, and also `ff_ioerr4`, which has the same fields.
    pub struct LayoutErrorArgs {
        pub offset: u64,
        pub length: u64,
        pub stateid: StateId,
        pub errors: List<DeviceError, DEVICE_ERRORS_MAX>,
    }

    pub struct IoTotals {
        pub count: u64,
        pub bytes: u64,
    }

    pub struct LayoutStatsArgs {
        pub offset: u64,
        pub length: u64,
        pub stateid: StateId,
        pub read: IoTotals,
        pub write: IoTotals,
        pub device: DeviceId,
        pub update: LayoutBody,
    }
}
