//! `fanfs import` and `fanfs export`.

mod export;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use fanfs_config::Config;
use fanfs_control::import::{ImportQuery, Outside, Owner, ProblemKind, TransferReport};
use fanfs_control::{Account, Bucket, Query, Source};

use super::cluster::{Options, decode};
use super::output::{plain, size};
use super::path::{ClusterPath, from_root, in_namespace, real_path};

const ENDPOINT_VARIABLES: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
const PRIVATE_HINT: &str = "A bucket is root's alone until a run gives it an --owner or a --mode.\n";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Adopt a directory that the data servers can see, or a bucket's prefix, without copying its data
    ///
    /// Run it again to resume, or to pick up what has changed in the source. It never writes to the source, and
    /// never overwrites what was changed here.
    #[command(after_help = "Examples:
  fanfs import /mnt/old-nas/projects /projects
  fanfs import s3://datasets/imagenet /sets/imagenet --owner 1000:500 --mode 640")]
    Import {
        /// A directory at the same path on every data server, or s3://BUCKET/PREFIX
        source: OsString,
        /// From the root of the namespace, or under a mount of it. It is made if it is missing
        path: ClusterPath,
        #[command(flatten)]
        bucket: BucketOptions,
        /// Who is to own a bucket's objects [default: 0:0, or as in the last run]
        #[arg(long, value_name = "UID:GID", value_parser = parse_owner)]
        owner: Option<Owner>,
        /// The mode for a bucket's objects [default: 600, or as in the last run]
        #[arg(long, value_name = "OCTAL", value_parser = parse_mode)]
        mode: Option<u32>,
        /// Also bring back what was deleted or renamed here since an earlier run
        #[arg(long)]
        restore: bool,
        /// Go on although the source is an empty prefix, has become empty, or is no longer a mount point
        #[arg(long)]
        accept_empty: bool,
        /// Let snapshots go on reading files whose ctime alone has changed in the source, for no reason that shows
        #[arg(long)]
        trust_mtime: bool,
        /// Also import the directories .snapshot and .zfs, in which a NAS shows its snapshots
        #[arg(long)]
        with_snapshots: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Write a directory out as plain files, to this machine or to a bucket
    ///
    /// Run it again to resume: a file that is there with the same size and mtime is passed over.
    #[command(after_help = "Examples:
  fanfs export /projects /mnt/new-nas/projects
  fanfs export /sets/imagenet/.snapshot/v1 s3://datasets/imagenet-v1")]
    Export {
        /// From the root of the namespace, or under a mount of it
        path: ClusterPath,
        /// A directory on this machine, which is made if it is missing, or s3://BUCKET/PREFIX
        target: OsString,
        #[command(flatten)]
        bucket: BucketOptions,
        /// Replace files in the target that differ
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(clap::Args)]
pub struct BucketOptions {
    /// The bucket's server [default: that of a configured bucket of the same name, or else AWS_ENDPOINT]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The bucket's region [default: that of a configured bucket of the same name, or else AWS_REGION]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// The profile that has the bucket's keys, in --credentials-file or else in ~/.aws
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// A file with the bucket's keys, like ~/.aws/credentials. For an import, each data server reads its own
    #[arg(long, value_name = "FILE")]
    credentials_file: Option<PathBuf>,
}

fn parse_owner(text: &str) -> Result<Owner, &'static str> {
    let ids = text.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    ids.map(|(uid, gid)| Owner { uid, gid }).ok_or("expected two numbers, as in 1000:500")
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("expected three octal digits, as in 640")
}

impl BucketOptions {
    /// The bucket that `given` names, if it is a URL. This is for a command that asks no server.
    pub fn resolve(self, given: &Path, config: Option<&Config>) -> anyhow::Result<Option<Bucket>> {
        let configured =
            config.and_then(|config| config.mds.as_ref()).into_iter().flat_map(|mds| mds.buckets.values());
        Ok(match self.outside(given.into())?.completed(configured) {
            Source::Prefix(bucket) => Some(bucket),
            Source::Directory(_) => None,
        })
    }

    fn outside(self, given: OsString) -> anyhow::Result<Outside> {
        let absolute = |file: PathBuf| {
            let file = std::path::absolute(file)?.into_os_string().into_string();
            file.ok().context("the path of --credentials-file must be UTF-8")
        };
        let credentials_file = self.credentials_file.map(absolute).transpose()?;
        let account = Account { region: self.region, profile: self.profile, credentials_file };
        if !given.as_bytes().starts_with(b"s3://") {
            ensure!(self.endpoint.is_none(), "--endpoint is for a bucket, as in s3://bucket/prefix");
            ensure!(
                account == Account::default(),
                "--region, --profile and --credentials-file are for a bucket"
            );
            let path = std::path::absolute(&given).with_context(|| format!("{given:?}"))?;
            let location = Source::Directory(path.into_os_string().into_vec().into());
            return Ok(Outside { location, default_endpoint: None });
        }
        // The endpoint is stored, and shown in messages.
        let has_keys = self.endpoint.as_ref().is_some_and(|url| url.contains('@'));
        ensure!(!has_keys, "--endpoint must not hold keys; give them with --credentials-file");
        let url = given.into_string().ok().context("a bucket's prefix must be UTF-8")?;
        let mut variables = ENDPOINT_VARIABLES.iter().filter_map(|name| std::env::var(name).ok());
        Ok(Outside {
            location: Source::Prefix(Bucket { endpoint: self.endpoint, account, ..Bucket::at(url) }),
            default_endpoint: variables.find(|value| !value.is_empty()),
        })
    }
}

/// Refuses an import that could go on importing what it has made, through a mount of the cluster. Only this machine's
/// mounts are known here.
fn refuse_own_result(source: &Source, path: &[u8], options: &Options) -> anyhow::Result<()> {
    if let Source::Directory(directory) = source
        && let Some(real) = real_path(Path::new(OsStr::from_bytes(directory)))
        && let Some(inside) = in_namespace(&real, options)?
    {
        ensure!(
            !from_root(path).starts_with(&inside),
            "{real:?} is {inside:?} of this cluster, and holds the target"
        );
    }
    Ok(())
}

fn render(verb: &str, report: &TransferReport) -> String {
    let mut text = String::new();
    for problem in &report.problems {
        let kind = match problem.kind {
            ProblemKind::Failed => "failed",
            ProblemKind::Conflict => "conflict",
            ProblemKind::Kept => "kept",
            ProblemKind::Warning => "warning",
        };
        text += &format!("{kind}: {}: {}\n", plain(&problem.path), plain(&problem.reason));
    }
    let &TransferReport { failed, conflicts, kept, warnings, .. } = report;
    let unnamed = (failed + conflicts + kept + warnings).saturating_sub(report.problems.len() as u64);
    if unnamed > 0 {
        text += &format!("and {unnamed} more\n");
    }
    let others = [
        (report.updated, "updated"),
        (report.removed, "removed"),
        (report.unchanged, "unchanged"),
        (kept, "kept"),
        (conflicts, "in conflict"),
        (warnings, "with a warning"),
        (failed, "failed"),
    ];
    let others =
        others.iter().filter(|&&(count, _)| count > 0).map(|(count, what)| format!(", {count} {what}"));
    let (bytes, seconds, added) = (size(report.bytes), report.seconds, report.added);
    text + &format!("{verb} {bytes} in {seconds:.1} s: {added} added{}.\n", String::from_iter(others))
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let mut takes_defaults = false;
    let (verb, json, options) = match command {
        Command::Import {
            source,
            path,
            bucket,
            owner,
            mode,
            restore,
            trust_mtime,
            accept_empty,
            with_snapshots,
            options,
        } => {
            let (source, path) = (bucket.outside(source)?, path.resolve(&options)?);
            let is_bucket = matches!(source.location, Source::Prefix(_));
            ensure!(is_bucket || owner.is_none() && mode.is_none(), "--owner and --mode are for a bucket");
            takes_defaults = is_bucket && owner.is_none() && mode.is_none();
            refuse_own_result(&source.location, &path, &options)?;
            let query = ImportQuery {
                source,
                path,
                owner,
                mode,
                accepts_empty: accept_empty,
                restores: restore,
                trusts_mtime: trust_mtime,
                takes_snapshots: with_snapshots,
            };
            ("Imported", options.follow(&Query::Import(query), None)?, options)
        }
        Command::Export { path, target, bucket, overwrite, options } => {
            let report = export::run(path.resolve(&options)?, bucket.outside(target)?, overwrite, &options)?;
            ("Exported", serde_json::to_vec(&report)?.into(), options)
        }
    };
    options.show(&json, |report: &TransferReport| {
        let is_first = report.added > 0 && report.added == report.done() - report.failed;
        render(verb, report) + if takes_defaults && is_first { PRIVATE_HINT } else { "" }
    })?;
    ensure!(decode::<TransferReport>(&json)?.failed == 0, "not everything could be {}", verb.to_lowercase());
    Ok(())
}
