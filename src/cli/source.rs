//! `fanfs source`.

use fanfs_control::import::SourceReport;
use fanfs_control::{Query, Task};

use super::cluster::Options;
use super::output::{headed, size};
use super::path::ClusterPath;
use super::tasks::perform;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each import, and how much is still read from its source
    #[command(after_help = "Examples:\n  fanfs source list\n  fanfs source list --json")]
    List(Options),
    /// Move in all that still depends on an import's source, wherever it is now, so that the source can go
    #[command(after_help = "Examples:\n  fanfs source retire /projects")]
    Retire {
        /// The directory that was imported into, or the source as `fanfs source list` shows it
        path: ClusterPath,
        /// Go on although the last import was cut short or had failures, and do without what it missed
        #[arg(long)]
        accept_incomplete: bool,
        #[command(flatten)]
        options: Options,
    },
}

fn render(sources: &[SourceReport]) -> String {
    let row = |it: &SourceReport| {
        let path = it.path.clone().unwrap_or("-".into());
        [path, it.source.clone(), it.files_left.to_string(), size(it.bytes_left)]
    };
    headed(["PATH", "SOURCE", "FILES LEFT", "SIZE LEFT"], sources.iter().map(row))
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(options) => {
            let json = options.follow(&Query::Sources, None)?;
            options.show(&json, |sources: &Vec<_>| render(sources))
        }
        Command::Retire { path, accept_incomplete, options } => perform(
            Task::Retire { path: path.resolve(&options)?, accepts_incomplete: accept_incomplete },
            &options,
            None,
        ),
    }
}
