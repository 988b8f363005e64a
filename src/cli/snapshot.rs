//! `fanfs snapshot`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use bytes::Bytes;
use fanfs_control::Query;
use fanfs_control::reports::counted;
use fanfs_control::snapshot::{SnapshotList, SnapshotQuery, SnapshotReport};

use super::cluster::Options;
use super::output::{headed, plain, size};
use super::path::ClusterPath;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep read-only versions of a directory, without copying data
    #[command(subcommand)]
    Snapshot(Action),
}

#[derive(clap::Args)]
pub struct Named {
    /// The directory, from the root of the namespace, or under a mount of it
    path: ClusterPath,
    /// The snapshot's name in PATH/.snapshot
    name: OsString,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Keep a directory as it is now, in PATH/.snapshot/NAME
    #[command(after_help = "Examples:\n  fanfs snapshot create /datasets/imagenet v1")]
    Create(Named),
    /// Show the snapshots of a directory, or of all directories
    #[command(
        after_help = "Examples:\n  fanfs snapshot list\n  fanfs snapshot list /datasets/imagenet --json"
    )]
    List {
        /// From the root of the namespace, or under a mount of it
        path: Option<ClusterPath>,
        #[command(flatten)]
        options: Options,
    },
    /// Delete a snapshot. The space that only it holds is freed in the background
    #[command(after_help = "Examples:\n  fanfs snapshot delete /datasets/imagenet v1")]
    Delete(Named),
    /// Make a writable directory from a snapshot, without copying data
    #[command(after_help = "Examples:\n  fanfs snapshot clone /datasets/imagenet v1 /scratch/relabelled")]
    Clone {
        #[command(flatten)]
        snapshot: Named,
        /// The new directory, which must not exist
        target: ClusterPath,
    },
}

impl Named {
    /// Sends the query that `query` builds from the path and the name, and reports the result with `verb`.
    fn run(self, verb: &str, query: impl FnOnce(Bytes, Bytes) -> SnapshotQuery) -> anyhow::Result<()> {
        let query = query(self.path.resolve(&self.options)?, self.name.into_vec().into());
        let json = self.options.follow(&Query::Snapshot(query), None)?;
        self.options.show(&json, |SnapshotReport { path, name, bytes, files, sources, .. }| {
            let place = plain(&format!("{}/.snapshot/{name}", path.trim_end_matches('/')));
            let warnings = sources.iter().map(|source| {
                format!(
                    "warning: it depends on the source {}, and loses what is changed there. `fanfs source retire` \
                     moves the data in.\n",
                    plain(source)
                )
            });
            let files = counted(*files, "file", "files");
            format!("{verb} {place}: {files}, {}.\n{}", size(*bytes), String::from_iter(warnings))
        })
    }
}

fn render(list: &SnapshotList) -> String {
    let row = |it: &SnapshotReport| {
        [it.path.clone(), it.name.clone(), it.taken_at.clone(), it.files.to_string(), size(it.bytes)]
    };
    headed(["DIRECTORY", "NAME", "TAKEN", "FILES", "SIZE"], list.snapshots.iter().map(row))
}

pub fn run(Command::Snapshot(action): Command) -> anyhow::Result<()> {
    match action {
        Action::Create(named) => named.run("Created", |path, name| SnapshotQuery::Create { path, name }),
        Action::Delete(named) => named.run("Deleted", |path, name| SnapshotQuery::Delete { path, name }),
        Action::Clone { snapshot, target } => {
            let target = target.resolve(&snapshot.options)?;
            snapshot.run("Cloned", |path, name| SnapshotQuery::Clone { path, name, target })
        }
        Action::List { path, options } => {
            let path = path.map(|path| path.resolve(&options)).transpose()?;
            options.report(&Query::Snapshot(SnapshotQuery::List(path)), render)
        }
    }
}
