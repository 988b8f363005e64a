//! Clients and what they do: the answers to `fanfs clients`, `fanfs top` and `fanfs doctor`.

mod attribution;
mod clients;
mod sampler;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use bytes::{Buf, Bytes};
use fanfs_control::activity::{
    ActivityQuery, BRIEFED_SERVERS_MAX, BRIEFING_PROCEDURE, BRIEFING_PROGRAM, BRIEFING_VERSION,
    BriefedServer, Briefing, PathReport,
};
use fanfs_layout::FileId;
use fanfs_rpc::{Call, Rejection};
use fanfs_xdr::Encoder;

pub use self::attribution::ActivityState;
pub use self::sampler::Sampler;
use super::MetadataServer;
use super::error::FsError;
use super::queries::json;
use super::tables::Tables;
use super::tasks::Meter;
use super::volume::ROOT;

/// Paths have no limit of their own, and reports have one.
const PATH_CHARACTERS_MAX: usize = 1024;
/// How many files one transaction looks up.
const PAGE_FILES: usize = 128;

/// The path of `file`, cut to its first `depth` names. `None` if it has been deleted.
fn path_text(tables: &mut Tables, file: FileId, depth: usize) -> Option<String> {
    let path = tables.path_of(file).ok()??;
    let names: Vec<_> = path.split(|&byte| byte == b'/').skip(1).take(depth).collect();
    Some(
        format!("/{}", String::from_utf8_lossy(&names.join(&b'/')))
            .chars()
            .take(PATH_CHARACTERS_MAX)
            .collect(),
    )
}

impl MetadataServer {
    pub(super) async fn answer_activity(&self, query: ActivityQuery, _: &Meter) -> anyhow::Result<Bytes> {
        match query {
            ActivityQuery::Path(path) => json(&self.trace(&path).await?),
            ActivityQuery::Clients => json(&self.list_clients()),
            ActivityQuery::HeldBy(client) => json(&self.held_by(&client).await?),
            ActivityQuery::HoldersOf(path) => json(&self.holders_of(&path).await?),
            ActivityQuery::Evict(client) => json(&self.evict_client(&client).await?),
            ActivityQuery::Sample { seconds, depth } => json(&self.sample(seconds, depth).await?),
        }
    }

    fn volume_id(&self) -> String {
        let mut id = &self.volume.cluster.0[..];
        format!("{:x}:{:x}", id.get_u64(), id.get_u64())
    }

    async fn trace(&self, path: &[u8]) -> Result<PathReport, FsError> {
        let names = || path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let found_names = self.durably(|core| {
            let mut file = ROOT;
            for (count, name) in names().enumerate() {
                let Some(entry) = core.tables.entry(file, name)? else { return Ok(count) };
                file = entry.file;
            }
            Ok(names().count())
        });
        let found_names = found_names.await?;
        Ok(PathReport { volume: self.volume_id(), found_names, missing_names: names().count() - found_names })
    }

    /// Answers a call on the NFS port that is not for NFS.
    pub(super) fn brief(&self, call: &Call) -> Result<Encoder, Rejection> {
        match (call.program, call.version, call.procedure) {
            (BRIEFING_PROGRAM, BRIEFING_VERSION, BRIEFING_PROCEDURE) => {}
            (BRIEFING_PROGRAM, BRIEFING_VERSION, _) => return Err(Rejection::ProcedureUnavailable),
            _ => return Err(Rejection::ProgramUnavailable),
        }
        let (client, reached) = (call.connection.peer().ip(), call.connection.local().ip());
        // From any port: the caller need not be root.
        self.exports.read().admit(SocketAddr::new(client, 0)).map_err(|_| Rejection::AuthTooWeak)?;
        let core = self.lock();
        let servers =
            core.cluster.members(core.now).take(BRIEFED_SERVERS_MAX).map(|(name, up)| BriefedServer {
                name: name.to_owned(),
                address: up.map(|(_, address)| address.for_client(reached)),
            });
        Ok(Encoder::of(&Briefing {
            volume: self.volume_id(),
            in_grace: core.state.in_grace(),
            proxied_bytes: core.state.proxied_bytes(client),
            data_servers: servers.collect(),
        }))
    }
}
