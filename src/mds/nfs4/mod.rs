//! The NFSv4.1 and 4.2 front end: thin handlers from typed arguments to typed results, by subject.

mod acl;
mod callbacks;
mod closing;
mod compound;
mod copy;
mod get_attributes;
mod handles;
mod io;
mod layouts;
mod listing;
mod locks;
mod names;
mod open;
mod refusals;
mod repeats;
mod sessions;
mod set_attributes;
mod sighting;
mod sparse;
#[cfg(test)]
mod tests;
mod xattrs;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fanfs_control::activity::{BRIEFING_PROCEDURE, BRIEFING_PROGRAM, BRIEFING_VERSION};
use fanfs_rpc::{Call, Connection, Rejection, Service};
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs4::{PROGRAM, Procedure, VERSION};
use tokio::time::Instant;

use self::compound::Compound;
use self::refusals::{Refusal, Refusals};
use self::repeats::OwedResults;
use crate::activity::Activity;
use crate::exports::ExportTable;
use crate::fs::FileSystem;
use crate::groups::Groups;
use crate::io::DataPath;
use crate::metrics::Metrics;

/// An NFSv3 mount begins with a call to this program (RFC 1813 appendix I).
const MOUNT_PROGRAM: u32 = 100_005;

/// Its alignment keeps the count of its references, which every call changes, out of the cache lines of its fields.
#[repr(align(128))]
pub struct Nfs4Server {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    exports: ExportTable,
    groups: Arc<Groups>,
    activity: Arc<Activity>,
    metrics: Arc<Metrics>,
    refusals: Refusals,
    owed_results: OwedResults,
    lease_seconds: u32,
    is_closing: AtomicBool,
}

impl Nfs4Server {
    pub fn new(
        fs: Arc<FileSystem>,
        io: Arc<DataPath>,
        exports: ExportTable,
        groups: Arc<Groups>,
        activity: Arc<Activity>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            lease_seconds: fs.state().clients().lease().as_secs() as u32,
            fs,
            io,
            exports,
            groups,
            activity,
            metrics,
            refusals: Refusals::default(),
            owed_results: OwedResults::default(),
            is_closing: AtomicBool::new(false),
        }
    }

    pub fn exports(&self) -> &ExportTable {
        &self.exports
    }

    /// Answers a call on the NFS port that is not for NFS.
    fn brief(&self, call: &Call) -> Result<Encoder, Rejection> {
        match (call.program, call.version, call.procedure) {
            (BRIEFING_PROGRAM, BRIEFING_VERSION, BRIEFING_PROCEDURE) => {}
            (BRIEFING_PROGRAM, BRIEFING_VERSION, _) => return Err(Rejection::ProcedureUnavailable),
            _ => return Err(Rejection::ProgramUnavailable),
        }
        let (client, reached) = (call.connection.peer().ip(), call.connection.local().ip());
        // It may come from any port: the caller need not be root.
        self.exports.current().admit(SocketAddr::new(client, 0)).map_err(|_| Rejection::AuthTooWeak)?;
        Ok(Encoder::of(&self.activity.briefing(client, reached)))
    }
}

impl Service for Nfs4Server {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        if call.program == MOUNT_PROGRAM {
            self.log_refusal(call.connection.peer(), Refusal::Version(3, None));
        }
        if call.program != PROGRAM {
            return self.brief(&call);
        }
        if call.version != VERSION {
            self.log_refusal(call.connection.peer(), Refusal::Version(call.version, None));
            return Err(Rejection::VersionMismatch { low: VERSION, high: VERSION });
        }
        match Procedure::from_number(call.procedure).ok_or(Rejection::ProcedureUnavailable)? {
            Procedure::Null => Ok(Encoder::default()),
            Procedure::Compound => {
                let began = Instant::now();
                self.fs.db().commits().room().await;
                self.hold_if_closing().await;
                let exports = self.exports.current();
                let reply = Compound::serve(&self, &exports, &call).await;
                self.metrics.calls.time_compound(began.elapsed());
                reply
            }
        }
    }

    fn note_bad_credential(&self, connection: &Connection) {
        self.log_refusal(connection.peer(), Refusal::Flavour);
    }
}
