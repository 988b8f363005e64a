//! The NFSv4 operations: thin handlers from typed arguments to typed results, by subject.

mod acl;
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
mod sessions;
mod set_attributes;
mod sparse;
#[cfg(test)]
mod tests;
mod xattrs;

use std::sync::Arc;

use fanfs_rpc::{Call, Connection, Rejection, Service};
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs4::{PROGRAM, Procedure, VERSION};
use tokio::time::Instant;

use self::compound::Compound;
use super::MetadataServer;
use super::refusals::Refusal;

/// An NFSv3 mount begins with a call to this program (RFC 1813 appendix I).
const MOUNT_PROGRAM: u32 = 100_005;

impl Service for MetadataServer {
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
                self.commits.room().await;
                self.hold_if_closing().await;
                let exports = self.exports.read().clone();
                let reply = Compound::serve(&self, &exports, &call).await;
                self.metrics.time_compound(began.elapsed());
                reply
            }
        }
    }

    fn note_bad_credential(&self, connection: &Connection) {
        self.log_refusal(connection.peer(), Refusal::Flavour);
    }
}
