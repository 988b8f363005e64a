//! `fanfs status`.

use super::cluster::Options;
use super::output::{plain, size, table};
use crate::control::Query;
use crate::control::reports::{DriveState, DriveStatus, MetadataServerState, NodeReport, StatusReport};

const LOST_FILES_SHOWN_MAX: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
}

/// Succeeds whenever it got an answer, however bad the health.
pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    arguments.options.report(&Query::Status, render)
}

fn render(report: &StatusReport) -> String {
    // A standby knows no figures.
    let is_from_standby =
        report.metadata_servers.first().is_some_and(|own| own.state != MetadataServerState::Active);
    let summary = [
        ["health".into(), word(report.health)],
        ["space".into(), format!("{} free of {}", size(report.free_bytes), size(report.total_bytes))],
        ["files".into(), report.files.to_string()],
        ["clients".into(), report.clients.to_string()],
    ];
    let mut text = table(summary.into_iter().take(if is_from_standby { 1 } else { usize::MAX }));
    if !report.metadata_servers.is_empty() {
        let heading = ["METADATA SERVER", "STATE", "ADDRESS"].map(String::from);
        let rows = report
            .metadata_servers
            .iter()
            .map(|mds| [mds.name.clone(), word(mds.state), mds.address.clone()]);
        text += &format!("\n{}", table([heading].into_iter().chain(rows)));
    }
    if report.segments.misplaced > 0 {
        text += &format!("moving   {} segments\n", report.segments.misplaced);
    }
    if !report.nodes.is_empty() {
        let heading = ["NODE / DRIVE", "STATE", "USED", "FREE", "SIZE", "ADDRESS"].map(String::from);
        let rows = report
            .nodes
            .iter()
            .flat_map(|node| [node_row(node)].into_iter().chain(node.drives.iter().map(drive_row)));
        text += &format!("\n{}", table([heading].into_iter().chain(rows)));
    }
    if !report.warnings.is_empty() {
        text.push('\n');
        text.extend(report.warnings.iter().map(|warning| format!("warning: {}\n", plain(warning))));
    }
    text.extend(
        report.lost_files.iter().take(LOST_FILES_SHOWN_MAX).map(|path| format!("lost: {}\n", plain(path))),
    );
    if report.lost_files.len() > LOST_FILES_SHOWN_MAX {
        text += "lost: more, which --json lists\n";
    }
    text
}

/// Without free space and size: drives may share a file system, so theirs do not add up.
fn node_row(node: &NodeReport) -> [String; 6] {
    let address = node.address.clone().unwrap_or_default();
    [node.name.clone(), word(node.state), size(node.used_bytes), String::new(), String::new(), address]
}

fn drive_row(drive: &DriveStatus) -> [String; 6] {
    let [used, free, total] = [drive.used_bytes, drive.free_bytes, drive.total_bytes].map(size);
    let state =
        if drive.draining && drive.state == DriveState::Up { "draining".into() } else { word(drive.state) };
    [format!("  {}", drive.path), state, used, free, total, String::new()]
}

fn word(state: impl std::fmt::Debug) -> String {
    format!("{state:?}").to_lowercase()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_report_becomes_a_table() {
        let json = r#"{"health": "degraded", "warnings": ["b\u001b is down"], "clients": 2, "files": 10,
            "total_bytes": 4096, "free_bytes": 1536, "from_a_newer_server": 1, "nodes": [
            {"name": "a", "state": "up", "address": "10.0.0.7:2050", "used_bytes": 7, "drives": [
                {"path": "/nvme0", "state": "full", "used_bytes": 7, "total_bytes": 4096, "free_bytes": 0}]},
            {"name": "b\u001b", "state": "down", "address": null, "used_bytes": 0, "drives": []}]}"#;
        let expected = r"health   degraded
space    1.5 KiB free of 4 KiB
files    10
clients  2

NODE / DRIVE  STATE  USED  FREE  SIZE   ADDRESS
a             up     7 B                10.0.0.7:2050
  /nvme0      full   7 B   0 B   4 KiB
b\u{1b}       down   0 B

warning: b\u{1b} is down
";
        assert_eq!(super::render(&serde_json::from_str(json).unwrap()), expected);
    }
}
