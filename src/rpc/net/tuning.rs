//! What TCP knows of a connection, and its knobs. They only bear on speed, so a failure is ignored.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{IPPROTO_TCP, TCP_INFO, TCP_WINDOW_CLAMP, c_int, socklen_t, tcp_info};
use socket2::SockRef;
use tokio::net::TcpStream;

/// The largest window that TCP can offer (RFC 7323 section 2.3). The socket's buffer still bounds it.
const WINDOW_BYTES_MAX: usize = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct RoundTrip {
    /// The mean of the last few.
    pub smoothed: Duration,
    /// The shortest of the last minutes, which met no queue.
    pub shortest: Duration,
}

pub fn round_trip(socket: &TcpStream) -> RoundTrip {
    let (mut info, mut length) = (MaybeUninit::<tcp_info>::zeroed(), size_of::<tcp_info>() as socklen_t);
    // SAFETY: the pointer leads to `length` bytes, for which zeros are valid whether or not the call fills them.
    let info = unsafe {
        libc::getsockopt(socket.as_raw_fd(), IPPROTO_TCP, TCP_INFO, info.as_mut_ptr().cast(), &mut length);
        info.assume_init()
    };
    let [smoothed, shortest] =
        [info.tcpi_rtt, info.tcpi_min_rtt].map(|micros| Duration::from_micros(micros.into()));
    RoundTrip { smoothed, shortest }
}

/// Bounds what the socket holds that is not on its way yet. `None` restores the system's setting.
pub fn limit_unsent(socket: &TcpStream, bytes: Option<u32>) {
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(bytes.unwrap_or(0));
}

/// Bounds what the peer may have on its way. Unlike a smaller buffer, this can be undone.
pub fn limit_window(socket: &TcpStream, bytes: Option<usize>) {
    let (value, length) = (
        bytes.map_or(WINDOW_BYTES_MAX, |bytes| bytes.min(WINDOW_BYTES_MAX)) as c_int,
        size_of::<c_int>() as socklen_t,
    );
    // SAFETY: the pointer leads to `length` bytes, which the call only reads.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), IPPROTO_TCP, TCP_WINDOW_CLAMP, (&raw const value).cast(), length)
    };
}
