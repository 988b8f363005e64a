//! Clients and what they do: the answers to `fanfs clients`, `fanfs top` and `fanfs doctor`.

mod attribution;
mod clients;
mod sampler;
mod tally;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::ensure;
use bytes::{Buf, Bytes};
use fanfs_control::activity::{
    ActivityQuery, BRIEFED_SERVERS_MAX, BriefedServer, Briefing, DIRECTORY_DEPTH_MAX, PathReport,
    SAMPLE_SECONDS_MAX, TopReport,
};
use fanfs_control::usage::Recorder;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use self::attribution::{ReturnedLayouts, attribute};
use self::clients::{evict, held_by, holders_of, list_clients};
use self::sampler::{FRAME_TIME, Sampler};
use self::tally::Tally;
use crate::error::FsError;
use crate::fs::FileSystem;
use crate::namespace::path_of;
use crate::report::json;
use crate::schema::ROOT;

/// A report cuts paths to this length, since they have no limit of their own.
const PATH_CHARACTERS_MAX: usize = 1024;

/// Gives the first `depth` names of the path of `file`, or `None` if that has been deleted or cannot be found.
async fn path_text(fs: &FileSystem, file: FileId, depth: usize) -> Option<String> {
    let path = fs.attempt(|tx| path_of(tx, file)).await.ok()??;
    let names: Vec<_> = path.split(|&byte| byte == b'/').skip(1).take(depth).collect();
    Some(
        format!("/{}", String::from_utf8_lossy(&names.join(&b'/')))
            .chars()
            .take(PATH_CHARACTERS_MAX)
            .collect(),
    )
}

/// Gives the volume's id in the form that Linux shows for a mount.
fn volume_id(fs: &FileSystem) -> String {
    let mut id = &fs.volume().cluster.0[..];
    format!("{:x}:{:x}", id.get_u64(), id.get_u64())
}

pub struct Activity {
    fs: Arc<FileSystem>,
    sampler: Sampler,
    returned_layouts: ReturnedLayouts,
}

impl Activity {
    pub fn new(fs: Arc<FileSystem>) -> Self {
        Self { fs, sampler: Sampler::default(), returned_layouts: ReturnedLayouts::default() }
    }

    /// Gives the recorder to which this server's own calls are charged.
    pub fn recorder(&self) -> &Arc<Recorder> {
        self.sampler.recorder()
    }

    /// Remembers the user of a layout while somebody watches, since a small file is closed long before its data server
    /// is asked. It does no harm in a transaction that runs again.
    pub fn before_layout_return(&self, client: ClientId, address: IpAddr, file: FileId) {
        if !self.recorder().is_on() {
            self.returned_layouts.clear();
        } else if let Some(user) = self.fs.state().files().peek(file).layout_user(client) {
            self.returned_layouts.note(address, file, user);
        }
    }

    pub async fn answer(&self, query: ActivityQuery) -> anyhow::Result<Bytes> {
        match query {
            ActivityQuery::Path(path) => json(&self.trace(&path).await?),
            ActivityQuery::Clients => json(&list_clients(&self.fs)),
            ActivityQuery::HeldBy(client) => json(&held_by(&self.fs, &client).await?),
            ActivityQuery::HoldersOf(path) => json(&holders_of(&self.fs, &path).await?),
            ActivityQuery::Evict(client) => json(&evict(&self.fs, &client).await?),
            ActivityQuery::Sample { seconds, depth } => json(&self.sample(seconds, depth).await?),
        }
    }

    async fn trace(&self, path: &[u8]) -> Result<PathReport, FsError> {
        let names = || path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let found_names = self.fs.commit(|tx| {
            let mut file = ROOT;
            for (count, name) in names().enumerate() {
                let Some(entry) = tx.entry(file, name)? else { return Ok(count) };
                file = entry.file;
            }
            Ok(names().count())
        });
        let found_names = found_names.await?;
        Ok(PathReport {
            volume: volume_id(&self.fs),
            found_names,
            missing_names: names().count() - found_names,
        })
    }

    async fn sample(&self, seconds: u32, depth: u32) -> anyhow::Result<TopReport> {
        ensure!((1..=SAMPLE_SECONDS_MAX).contains(&seconds), "a sample takes 1 to {SAMPLE_SECONDS_MAX} s");
        ensure!((1..=DIRECTORY_DEPTH_MAX).contains(&depth), "the depth is from 1 to {DIRECTORY_DEPTH_MAX}");
        let (mut tally, mut after) = (Tally::new(depth as usize), Instant::now());
        while tally.time < FRAME_TIME * seconds {
            let frame = self.sampler.frame_after(self.fs.cluster(), after).await;
            attribute(&self.fs, &self.returned_layouts, &frame, &mut tally).await;
            after = frame.ended_at;
        }
        Ok(tally.report(volume_id(&self.fs)))
    }

    /// Gives what `fanfs doctor` needs to know on the machine `client`, which has called this server at `reached`.
    pub fn briefing(&self, client: IpAddr, reached: IpAddr) -> Briefing {
        let (cluster, state) = (self.fs.cluster().view(), self.fs.state());
        let servers = cluster.members().take(BRIEFED_SERVERS_MAX).map(|member| BriefedServer {
            name: member.name,
            address: member.up.map(|(_, address)| address.for_client(reached)),
        });
        let there = state.clients().all().into_iter().filter(|it| it.address == client);
        Briefing {
            volume: volume_id(&self.fs),
            in_grace: state.grace().lasts(),
            proxied_bytes: there.map(|it| it.proxied_bytes()).sum(),
            data_servers: servers.collect(),
        }
    }
}
