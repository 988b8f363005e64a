//! Tells the log why a mount was refused. The client only learns "access denied" or "protocol not supported".

use std::collections::VecDeque;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{SequenceArgs, SessionId, Status};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::Nfs4Server;
use crate::error::quoted;
use crate::fs::FileSystem;
use crate::namespace::path_of;

/// The period in which a cause is logged once for an address, within the next two limits.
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
    /// Gives the refusal for a status from [`crate::exports::Exports`].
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
    /// Gives how many refusals were left out since the last that was logged, or `None` if this one is left out too.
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

    pub fn note_miss(&self, call: &SequenceArgs, directory: FileId, name: &[u8]) {
        if call.sequence < MOUNT_CALLS_MAX {
            let misses = &mut *self.misses.lock();
            misses.truncate(MISSES_MAX - 1);
            misses.push_front((call.session, Refusal::NoSuchPath(directory, Bytes::copy_from_slice(name))));
        }
    }

    pub fn take_miss(&self, session: SessionId) -> Option<Refusal> {
        let misses = &mut *self.misses.lock();
        let index = misses.iter().position(|(missed, _)| *missed == session)?;
        misses.remove(index).map(|(_, refusal)| refusal)
    }
}

impl Nfs4Server {
    /// Logs a refusal on a task of its own, since its path may have to be fetched.
    pub fn log_refusal(&self, client: SocketAddr, refusal: Refusal) {
        let Some(left_out) = self.refusals.admit(client.ip(), &refusal) else { return };
        let (fs, left_out) = (self.fs.clone(), (left_out > 0).then_some(left_out));
        fanfs_rt::task::spawn(async move {
            let cause = refusal.explain(&fs, client).await;
            warn!(left_out, "refused a mount from {}: {cause}", client.ip());
        });
    }
}

impl Refusal {
    async fn explain(&self, fs: &FileSystem, client: SocketAddr) -> String {
        let mut path = String::new();
        if let Self::NotExported(directory, name) | Self::NoSuchPath(directory, name) = self {
            let above = fs
                .attempt(|tx| path_of(tx, *directory))
                .await
                .ok()
                .flatten()
                .unwrap_or_else(|| b"...".to_vec());
            path = quoted(&[&above[..], name].join(&b'/'));
        }
        match self {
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
            Refusal::NotExported(..) => {
                format!("{path} does not exist, or is in no export that lists this address")
            }
            Refusal::NoSuchPath(..) => format!("{path} does not exist"),
        }
    }
}

#[cfg(test)]
impl Nfs4Server {
    /// The causes that were logged in the last period.
    pub async fn logged_refusals(&self) -> Vec<String> {
        let lines = self.refusals.logged.lock().lines.clone();
        futures_util::future::join_all(
            lines.iter().map(|(_, client, refusal)| refusal.explain(&self.fs, (*client, 5000).into())),
        )
        .await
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
