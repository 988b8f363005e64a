//! `fanfs policy`.

use std::path::PathBuf;

use fanfs_config::Config;
use fanfs_control::Query;
use fanfs_control::policy::{Amount, Change, ChangeKind, CheckReport, PolicyQuery};
use fanfs_control::reports::counted;
use fanfs_xdr::List;

use super::cluster::Options;
use super::output::{headed, plain, size};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Work with the rules that say where files go
    #[command(subcommand)]
    Policy(Action),
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show how many files and bytes the rules in a new configuration would move, and change nothing
    #[command(after_help = "Examples:
  fanfs policy check new.yaml
  fanfs policy check new.yaml --json | jq .changed.bytes")]
    Check {
        /// The metadata server's configuration, with the new rules
        file: PathBuf,
        #[command(flatten)]
        options: Options,
    },
}

pub fn run(Command::Policy(Action::Check { file, options }): Command) -> anyhow::Result<()> {
    let query = PolicyQuery::Check(List(Config::load_policies(&file)?));
    options.show(&options.follow(&Query::Policy(query), None)?, render)
}

fn render(CheckReport { examined, changed, changes, warnings }: &CheckReport) -> String {
    let mut text = String::new();
    if !changes.is_empty() {
        text = headed(["SETTING", "FROM", "TO", "FILES", "SIZE"], changes.iter().map(change_row)) + "\n";
    }
    text += &format!(
        "{} of {} would change ({} of {}).\n",
        changed.files,
        counted(examined.files, "file", "files"),
        size(changed.bytes),
        size(examined.bytes)
    );
    text.extend(warnings.iter().map(|warning| format!("warning: {}\n", plain(warning))));
    text
}

fn change_row(Change { kind, from, to, amount: Amount { files, bytes } }: &Change) -> [String; 5] {
    let setting = match kind {
        ChangeKind::Tier => "tier",
        ChangeKind::Copies => "copies",
        ChangeKind::Cache => "cache",
    };
    [setting.into(), from.clone(), to.clone(), files.to_string(), size(*bytes)]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_report_becomes_a_table() {
        let json = r#"{"examined": {"files": 9, "bytes": 4096}, "changed": {"files": 2, "bytes": 1024}, "warnings": [],
            "changes": [{"kind": "tier", "from": "default", "to": "bucket cold", "files": 2, "bytes": 1024}]}"#;
        let expected = "SETTING  FROM     TO           FILES  SIZE
tier     default  bucket cold  2      1 KiB

2 of 9 files would change (1 KiB of 4 KiB).
";
        assert_eq!(super::render(&serde_json::from_str(json).unwrap()), expected);
    }
}
