//! Types that many operations share (RFC 8881 section 3).

use std::net::{IpAddr, SocketAddr};

use crate::{Opaque, xdr_struct};

pub const HANDLE_BYTES_MAX: usize = 128;
/// `NFS4_OPAQUE_LIMIT`.
pub const OPAQUE_BYTES_MAX: usize = 1024;
/// The length of a lock or a layout that reaches the end of the file, however that grows.
pub const LENGTH_ALL: u64 = u64::MAX;

pub type FileHandle = Opaque<HANDLE_BYTES_MAX>;

xdr_struct! {
    #[derive(Copy, Hash, PartialOrd, Ord)]
    pub struct ClientId(pub u64);

    #[derive(Copy, Hash)]
    pub struct SessionId(pub [u8; 16]);

    #[derive(Copy, Hash)]
    pub struct DeviceId(pub [u8; 16]);

    #[derive(Copy, Hash, Default)]
    pub struct Verifier(pub [u8; 8]);

    #[derive(Copy, Hash)]
    pub struct StateId {
        pub seqid: u32,
        pub other: [u8; 12],
    }

    /// A time on the wire. `nanoseconds` is as it came: the receiver checks that it is below a second.
    #[derive(Copy, Default, PartialOrd, Ord)]
    pub struct Time {
        pub seconds: i64,
        pub nanoseconds: u32,
    }

    /// A directory's `change` attribute around an operation.
    #[derive(Copy, Default)]
    pub struct ChangeInfo {
        pub atomic: bool,
        pub before: u64,
        pub after: u64,
    }

    /// An open-owner or a lock-owner.
    #[derive(Hash)]
    pub struct StateOwner {
        pub client: ClientId,
        pub owner: Opaque<OPAQUE_BYTES_MAX>,
    }

    /// `netaddr4`: a netid and a universal address (RFC 5665).
    pub struct NetAddress {
        pub netid: String,
        pub address: String,
    }
}

/// The special stateids of RFC 8881 section 8.2.3.
impl StateId {
    pub const ANONYMOUS: Self = Self { seqid: 0, other: [0; 12] };
    pub const READ_BYPASS: Self = Self { seqid: u32::MAX, other: [0xff; 12] };
    pub const CURRENT: Self = Self { seqid: 1, other: [0; 12] };
    pub const INVALID: Self = Self { seqid: u32::MAX, other: [0; 12] };
}

impl From<SocketAddr> for NetAddress {
    fn from(address: SocketAddr) -> Self {
        let netid = if address.is_ipv4() { "tcp" } else { "tcp6" };
        let [high, low] = address.port().to_be_bytes();
        Self { netid: netid.into(), address: format!("{}.{high}.{low}", address.ip()) }
    }
}

impl NetAddress {
    /// The address, or `None` unless it is a well-formed TCP address.
    pub fn to_socket_address(&self) -> Option<SocketAddr> {
        let (rest, low) = self.address.rsplit_once('.')?;
        let (host, high) = rest.rsplit_once('.')?;
        let host = match self.netid.as_str() {
            "tcp" => IpAddr::V4(host.parse().ok()?),
            "tcp6" => IpAddr::V6(host.parse().ok()?),
            _ => return None,
        };
        Some(SocketAddr::new(host, u16::from_be_bytes([high.parse().ok()?, low.parse().ok()?])))
    }
}
