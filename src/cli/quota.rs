//! `fanfs quota` and `fanfs du`.

use fanfs_config::parse_size;
use fanfs_control::Query;
use fanfs_control::quota::{DirectoryReport, Limits, QuotaList, QuotaQuery};

use super::cluster::Options;
use super::output::{headed, size};
use super::path::ClusterPath;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Limit the bytes and files in directories
    #[command(subcommand)]
    Quota(Action),
    /// Show at once how much a directory holds, whatever its size
    #[command(after_help = "Examples:\n  fanfs du /projects/vision\n  fanfs du /mnt/fanfs/scratch --json")]
    Du(Directory),
}

#[derive(clap::Args)]
pub struct Directory {
    /// From the root of the namespace, or under a mount of it
    path: ClusterPath,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[group(required = true)]
pub struct NewLimits {
    /// The space of one copy of all its files, as in `10TiB`
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    bytes: Option<u64>,
    /// Its files, directories and links together
    #[arg(long, value_name = "COUNT")]
    files: Option<u64>,
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Limit a directory and all below it. A limit that is not named stays as it is
    #[command(after_help = "Examples:\n  fanfs quota set /projects/vision --bytes 10TiB --files 5000000")]
    Set {
        #[command(flatten)]
        directory: Directory,
        #[command(flatten)]
        limits: NewLimits,
    },
    /// Show every quota, and how much of it is used
    #[command(after_help = "Examples:\n  fanfs quota list --json")]
    List(Options),
    /// Take both limits off a directory
    #[command(after_help = "Examples:\n  fanfs quota remove /projects/vision")]
    Remove(Directory),
}

fn render(directories: &[DirectoryReport]) -> String {
    let row = |it: &DirectoryReport| {
        let bytes_limit = it.bytes_limit.map_or("-".to_owned(), size);
        let files_limit = it.files_limit.map_or("-".to_owned(), |files| files.to_string());
        [size(it.bytes), bytes_limit, it.files.to_string(), files_limit, it.path.clone()]
    };
    headed(["SIZE", "LIMIT", "FILES", "LIMIT", "DIRECTORY"], directories.iter().map(row))
}

impl Directory {
    fn run(self, query: impl FnOnce(bytes::Bytes) -> QuotaQuery) -> anyhow::Result<()> {
        let query = Query::Quota(query(self.path.resolve(&self.options)?));
        self.options.report(&query, |report: &DirectoryReport| render(std::slice::from_ref(report)))
    }
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Du(directory) => directory.run(QuotaQuery::Usage),
        Command::Quota(Action::Remove(directory)) => directory.run(QuotaQuery::Remove),
        Command::Quota(Action::Set { directory, limits: NewLimits { bytes, files } }) => {
            directory.run(|path| QuotaQuery::Set { path, limits: Limits { bytes, files } })
        }
        Command::Quota(Action::List(options)) => {
            options.report(&Query::Quota(QuotaQuery::List), |list: &QuotaList| render(&list.quotas))
        }
    }
}
