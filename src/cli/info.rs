//! `fanfs info`.

use super::cluster::Options;
use super::output::{size, table};
use super::path::ClusterPath;
use crate::control::Query;
use crate::control::reports::{CopyReport, InfoReport, SegmentReport};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fanfs info /checkpoints/step-900.pt
  fanfs info /mnt/fanfs/weights.bin --json")]
pub struct Arguments {
    /// From the root of the namespace, or under a mount of it
    path: ClusterPath,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { path, options }: Arguments) -> anyhow::Result<()> {
    options.report(&Query::Info { path: path.resolve(&options)? }, render)
}

fn render(report: &InfoReport) -> String {
    let facts = [
        ["kind".into(), report.kind.clone()],
        ["size".into(), format!("{} ({} bytes)", size(report.size), report.size)],
    ];
    let mut text =
        table(facts.into_iter().chain(report.stripe.map(|stripe| ["stripe".into(), size(stripe)])));
    if !report.segments.is_empty() {
        let heading = ["OFFSET", "LENGTH", "STATE", "COPIES"].map(String::from);
        text += &format!("\n{}", table([heading].into_iter().chain(report.segments.iter().map(segment_row))));
    }
    text
}

fn segment_row(segment: &SegmentReport) -> [String; 4] {
    let state = if segment.sealed { "sealed" } else { "open" };
    let copies = segment.copies.iter().map(place).reduce(|list, copy| format!("{list}, {copy}"));
    [size(segment.offset), size(segment.length), state.into(), copies.unwrap_or_else(|| "none".into())]
}

fn place(CopyReport { node, tier, drive, .. }: &CopyReport) -> String {
    match node {
        Some(node) => format!("{node}:{drive} ({tier})"),
        None => format!("bucket {tier}"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_report_becomes_a_table() {
        let json = r#"{"kind": "file", "size": 2097157, "stripe": 2097152, "segments": [
            {"offset": 0, "length": 2097152, "sealed": true,
                "copies": [{"node": "a", "tier": "default", "drive": "/nvme0"}]},
            {"offset": 2097152, "length": 5, "sealed": false, "copies": []}]}"#;
        let expected = "kind    file
size    2.0 MiB (2097157 bytes)
stripe  2 MiB

OFFSET  LENGTH  STATE   COPIES
0 B     2 MiB   sealed  a:/nvme0 (default)
2 MiB   5 B     open    none
";
        assert_eq!(super::render(&serde_json::from_str(json).unwrap()), expected);
    }
}
