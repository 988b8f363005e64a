//! Tells the log why a mount was refused. The client only learns "access denied" or "protocol not supported".

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{SequenceArgs, SessionId, Status};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::MetadataServer;
use super::error::quoted;

/// In each such period a cause is logged once for an address, within the next two limits.
const PERIOD: Duration = Duration::from_secs(60);
const LINES_MAX: usize = 32;
const LINES_PER_ADDRESS_MAX: usize = 8;
/// A mount walks its path within this many calls on one slot of a new session.
const MOUNT_CALLS_MAX: u32 = 128;
const MISSES_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Unlisted,
    InsecurePort,
    Flavour,
    /// The major version, and for version 4 the minor one.
    Version(u32, Option<u32>),
    /// A name above the client's exports that leads to none of them.
    NotExported(FileId, Bytes),
    NoSuchPath(FileId, Bytes),
}

impl Refusal {
    /// For a status that [`super::exports::Exports`] gave.
    pub fn of_export(status: Status) -> Self {
        if status == Status::Perm { Self::InsecurePort } else { Self::Unlisted }
    }
}

#[derive(Default)]
pub struct Refusals {
    logged: Mutex<Logged>,
    /// New sessions whose last call was a LOOKUP that found nothing. A mount's LOOKUP looks like any other, but if it
    /// fails, Linux ends the session with its next call.
    misses: Mutex<VecDeque<(SessionId, Refusal)>>,
}

#[derive(Default)]
struct Logged {
    lines: VecDeque<(Instant, IpAddr, Refusal)>,
    left_out: u64,
}

impl Refusals {
    /// If this one may be logged: how many were not since the last that was.
    fn admit(&self, client: IpAddr, refusal: &Refusal) -> Option<u64> {
        let Logged { lines, left_out } = &mut *self.logged.lock();
        lines.retain(|(at, ..)| at.elapsed() < PERIOD);
        let own = || lines.iter().filter(|(_, address, _)| *address == client);
        if lines.len() >= LINES_MAX
            || own().count() >= LINES_PER_ADDRESS_MAX
            || own().any(|(.., logged)| logged == refusal)
        {
            *left_out += 1;
            return None;
        }
        lines.push_back((Instant::now(), client, refusal.clone()));
        Some(std::mem::take(left_out))
    }

    pub fn note_call(&self, call: &SequenceArgs) {
        if call.sequence <= MOUNT_CALLS_MAX {
            self.take_miss(call.session);
        }
    }

    pub fn note_miss(&self, call: &SequenceArgs, folder: FileId, name: &[u8]) {
        if call.sequence < MOUNT_CALLS_MAX {
            let misses = &mut *self.misses.lock();
            misses.truncate(MISSES_MAX - 1);
            misses.push_front((call.session, Refusal::NoSuchPath(folder, Bytes::copy_from_slice(name))));
        }
    }

    pub fn take_miss(&self, session: SessionId) -> Option<Refusal> {
        let misses = &mut *self.misses.lock();
        let index = misses.iter().position(|(missed, _)| *missed == session)?;
        misses.remove(index).map(|(_, refusal)| refusal)
    }
}

impl MetadataServer {
    /// The caller must not hold the core's lock.
    pub(super) fn log_refusal(&self, client: SocketAddr, refusal: Refusal) {
        let Some(left_out) = self.refusals.admit(client.ip(), &refusal) else { return };
        let left_out = (left_out > 0).then_some(left_out);
        warn!(left_out, "refused a mount from {}: {}", client.ip(), self.explain(client, &refusal));
    }

    fn explain(&self, client: SocketAddr, refusal: &Refusal) -> String {
        let path = |folder: &FileId, name: &Bytes| {
            let above = self.transact(|core| core.tables.path_of(*folder)).0;
            let above = above.ok().flatten().unwrap_or_else(|| b"...".to_vec());
            quoted(&[&above[..], name].join(&b'/'))
        };
        match refusal {
            Refusal::Unlisted => "no export lists this address; add it to `clients` under mds.exports".into(),
            Refusal::InsecurePort => format!(
                "its source port {} is not below 1024, and the export is `secure`; mount without noresvport and \
                 NAT, or set `secure: false`",
                client.port()
            ),
            Refusal::Flavour => {
                "its security flavour is not AUTH_SYS; mount with sec=sys, and without xprtsec".into()
            }
            Refusal::Version(major, minor) => {
                let minor = minor.map(|minor| format!(".{minor}")).unwrap_or_default();
                format!("it asks for NFS version {major}{minor}; mount with vers=4.2 or vers=4.1")
            }
            Refusal::NotExported(folder, name) => {
                format!("{} does not exist, or is in no export that lists this address", path(folder, name))
            }
            Refusal::NoSuchPath(folder, name) => format!("{} does not exist", path(folder, name)),
        }
    }
}

#[cfg(test)]
impl MetadataServer {
    /// The causes that were logged in the last period.
    pub fn logged_refusals(&self) -> Vec<String> {
        let lines = self.refusals.logged.lock().lines.clone();
        lines.iter().map(|(_, client, refusal)| self.explain((*client, 5000).into(), refusal)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn no_client_floods_the_log_or_keeps_another_out_of_it() {
        let refusals = Refusals::default();
        let admits = |host: u8, refusal| refusals.admit([10, 0, 0, host].into(), &refusal).is_some();
        assert_eq!((0..100).filter(|_| admits(1, Refusal::Unlisted)).count(), 1);
        assert_eq!((0..100).filter(|&major| admits(2, Refusal::Version(major, None))).count(), 8);
        assert_eq!((3..103).filter(|&host| admits(host, Refusal::Unlisted)).count(), 23);
        tokio::time::sleep(PERIOD).await;
        assert_eq!(refusals.admit([10, 0, 0, 1].into(), &Refusal::Unlisted), Some(100 - 23));
    }
}
