//! `fanfs status`. It fits one screen however large the cluster is, unless all is asked for.

use std::collections::BTreeMap;

use fanfs_control::Query;
use fanfs_control::reports::{
    DriveState, DriveStatus, MetadataCopyReport, MetadataCopyState, MetadataServerState, NodeReport,
    StatusReport,
};

use super::cluster::Options;
use super::output::{headed, plain, size, table, word};

/// The lines that fit a screen. Of 24, one is the prompt's.
const SCREEN_LINES: usize = 23;
const SCREEN_COLUMNS: usize = 80;
/// The most lost or undrained files that are named.
const FILES_SHOWN_MAX: usize = 3;
const SEE_ALL: &str = "`fanfs status --all` lists everything.\n";

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fanfs status\n  fanfs status --all | less\n  fanfs status --json | jq -r .health"
)]
pub struct Arguments {
    /// List every node, drive and warning, also if that takes more than a screen
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    options: Options,
}

/// Prints the status. It succeeds whenever it got an answer, however bad the health.
pub fn run(Arguments { all, options }: Arguments) -> anyhow::Result<()> {
    options.report(&Query::Status, if all { render_all } else { render })
}

fn height(text: &str) -> usize {
    text.lines().map(|line| line.chars().count().div_ceil(SCREEN_COLUMNS).max(1)).sum()
}

fn paragraphs<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn render_all(report: &StatusReport) -> String {
    let warnings = report.warnings.iter().map(|warning| format!("warning: {}\n", plain(warning)));
    let notes: String = warnings.chain(file_lines(report, usize::MAX)).collect();
    paragraphs([&summary(report)[..], &metadata_table(report), &node_table(&report.nodes), &notes])
}

/// Renders the report, with what needs an admin before what only describes the cluster.
fn render(report: &StatusReport) -> String {
    let all = render_all(report);
    if height(&all) <= SCREEN_LINES {
        return all;
    }
    let (summary, mut notes) = (summary(report), String::new());
    let fits =
        |tiers: &str, notes: &str| height(&paragraphs([&summary[..], tiers, notes])) + 2 <= SCREEN_LINES;
    let lines: Vec<_> = warning_lines(&report.warnings).chain(file_lines(report, FILES_SHOWN_MAX)).collect();
    let mut left_out = 0;
    for line in lines {
        if fits("", &(notes.clone() + &line)) { notes += &line } else { left_out += 1 }
    }
    let tiers = Some(tier_table(&report.nodes)).filter(|tiers| left_out == 0 && fits(tiers, &notes));
    let footer = if left_out > 0 {
        format!("Warnings and files left out: {left_out}. {SEE_ALL}")
    } else {
        SEE_ALL.into()
    };
    paragraphs([&summary[..], &tiers.unwrap_or_default(), &notes, &footer])
}

/// Counts states, as in `2 down, 998 up`.
fn census(states: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for state in states {
        *counts.entry(state).or_default() += 1;
    }
    counts.iter().map(|(state, count)| format!("{count} {state}")).collect::<Vec<_>>().join(", ")
}

fn metadata_copy(MetadataCopyReport { state, node, .. }: &MetadataCopyReport) -> String {
    let node = plain(node.as_deref().unwrap_or_default());
    match state {
        MetadataCopyState::Current => format!("2 copies; the second on {node}"),
        MetadataCopyState::Copying => format!("1 copy; copying to {node}"),
        MetadataCopyState::Missing => "1 copy; no other is within reach".into(),
        MetadataCopyState::OneDomain => "1 copy; there is no other failure domain".into(),
    }
}

fn summary(report: &StatusReport) -> String {
    let (servers, segments) = (&report.metadata_servers, report.segments);
    let mut rows =
        vec![("health", word(report.health)), ("metadata", census(servers.iter().map(|it| word(it.state))))];
    // A standby knows no figures.
    if servers.first().is_none_or(|own| own.state == MetadataServerState::Active) {
        let nodes = census(report.nodes.iter().map(|node| word(node.state)));
        let drives = census(report.nodes.iter().flat_map(|node| &node.drives).map(drive_state));
        let buckets = report.buckets.iter().map(|bucket| bucket.used_bytes).reduce(u64::saturating_add);
        let in_buckets = buckets.map(|bytes| format!("; {} in buckets", size(bytes))).unwrap_or_default();
        let work = [
            (segments.undrained, format!("to drain ({})", size(report.undrained_bytes))),
            (segments.misplaced, "to move".into()),
            (segments.uncached, "to cache".into()),
        ];
        let work = work.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        rows.extend([
            ("metadata", report.metadata_copy.as_ref().map(metadata_copy).unwrap_or_default()),
            ("nodes", if nodes.is_empty() { nodes } else { format!("{nodes}; drives: {drives}") }),
            (
                "space",
                format!("{} free of {}{in_buckets}", size(report.free_bytes), size(report.total_bytes)),
            ),
            ("sources", sources_left(report)),
            ("files", report.files.to_string()),
            ("clients", report.clients.to_string()),
            ("segments", work.collect::<Vec<_>>().join(", ")),
        ]);
    }
    table(rows.into_iter().filter(|(_, text)| !text.is_empty()).map(|(title, text)| [title.into(), text]))
}

/// Says what is left in imported sources, and names the one that holds most.
fn sources_left(report: &StatusReport) -> String {
    let Some(most) = report.sources.iter().max_by_key(|it| it.bytes_left) else { return String::new() };
    let total = size(report.sources.iter().map(|it| it.bytes_left).fold(0, u64::saturating_add));
    let others = match report.sources.len() - 1 {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    format!("{total} still in {}{others}", most.source)
}

/// Formats one line for each kind of warning. Warnings of a kind differ only in their quoted names.
fn warning_lines(warnings: &[String]) -> impl Iterator<Item = String> {
    let mut kinds = BTreeMap::<String, (usize, usize)>::new();
    for (index, warning) in warnings.iter().enumerate() {
        let kind = warning.replace(r"\\", "").replace("\\\"", "").split('"').step_by(2).collect();
        kinds.entry(kind).or_insert((index, 0)).1 += 1;
    }
    let mut kinds: Vec<_> = kinds.into_values().collect();
    kinds.sort_unstable();
    kinds.into_iter().map(|(first, count)| match count - 1 {
        0 => format!("warning: {}\n", plain(&warnings[first])),
        more => format!("warning: {} ({more} more like this)\n", plain(&warnings[first])),
    })
}

fn file_lines(report: &StatusReport, count: usize) -> impl Iterator<Item = String> {
    [("lost", &report.lost_files), ("undrained", &report.undrained_files)].into_iter().flat_map(
        move |(state, paths)| paths.iter().take(count).map(move |path| format!("{state}: {}\n", plain(path))),
    )
}

fn section<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows = rows.peekable();
    if rows.peek().is_none() { String::new() } else { headed(heading, rows) }
}

fn metadata_table(report: &StatusReport) -> String {
    let rows =
        report.metadata_servers.iter().map(|mds| [mds.name.clone(), word(mds.state), mds.address.clone()]);
    section(["METADATA SERVER", "STATE", "ADDRESS"], rows)
}

fn tier_table(nodes: &[NodeReport]) -> String {
    let mut tiers = BTreeMap::<_, Vec<_>>::new();
    for node in nodes.iter() {
        tiers.entry(&node.tier).or_default().push(node);
    }
    let rows = tiers.into_iter().map(|(tier, nodes)| {
        let sum = |bytes: fn(&NodeReport) -> u64| size(nodes.iter().map(|node| bytes(node)).sum());
        let drives = nodes.iter().flat_map(|node| node.drives.iter().map(move |drive| (node, drive)));
        let fullness = drives.filter_map(|(node, drive)| {
            Some((100u64.saturating_sub(drive.free_bytes.checked_div(drive.total_bytes / 100)?), &node.name))
        });
        let fullest = fullness.max().map(|(percent, name)| format!("{percent}% on {name}"));
        let states = census(nodes.iter().map(|node| word(node.state)));
        [
            tier.clone(),
            states,
            sum(|node| node.used_bytes),
            sum(|node| node.cached_bytes),
            fullest.unwrap_or_default(),
        ]
    });
    section(["TIER", "NODES", "USED", "CACHED", "FULLEST DRIVE"], rows)
}

fn node_table(nodes: &[NodeReport]) -> String {
    let rows =
        nodes.iter().flat_map(|node| [node_row(node)].into_iter().chain(node.drives.iter().map(drive_row)));
    section(["NODE / DRIVE", "STATE", "USED", "FREE", "SIZE", "TIER", "ADDRESS"], rows)
}

/// A node's table row. It omits free space and size: drives may share a file system, so theirs do not add up.
fn node_row(node: &NodeReport) -> [String; 7] {
    let tier = match node.cached_bytes {
        0 => node.tier.clone(),
        bytes => format!("{} ({} cached)", node.tier, size(bytes)),
    };
    let address = node.address.clone().unwrap_or_default();
    [node.name.clone(), word(node.state), size(node.used_bytes), String::new(), String::new(), tier, address]
}

fn drive_state(drive: &DriveStatus) -> String {
    if drive.draining && drive.state == DriveState::Up { "draining".into() } else { word(drive.state) }
}

fn drive_row(drive: &DriveStatus) -> [String; 7] {
    let [used, free, total] = [drive.used_bytes, drive.free_bytes, drive.total_bytes].map(size);
    [format!("  {}", drive.path), drive_state(drive), used, free, total, String::new(), String::new()]
}

#[cfg(test)]
mod tests {
    use fanfs_control::reports::NodeState;

    use super::*;

    fn small() -> StatusReport {
        let json = r#"{"health": "degraded", "warnings": ["b\u001b is down"], "clients": 2, "files": 10,
            "total_bytes": 4096, "free_bytes": 1536, "from_a_newer_server": 1, "nodes": [
            {"name": "a", "state": "up", "address": "10.0.0.7:2050", "used_bytes": 7, "tier": "gpu", "cached_bytes": 3,
                "drives": [{"path": "/nvme0", "state": "full", "slow": false, "used_bytes": 7, "total_bytes": 4096, "free_bytes": 0}]},
            {"name": "b\u001b", "state": "down", "address": null, "used_bytes": 0, "drives": []}],
            "segments": {"lost": 0, "short_of_copies": 0, "misplaced": 4, "undrained": 1},
            "undrained_bytes": 4, "undrained_files": ["/step-9"]}"#;
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn a_small_cluster_is_shown_whole() {
        let expected = r"health    degraded
nodes     1 down, 1 up; drives: 1 full
space     1.5 KiB free of 4 KiB
files     10
clients   2
segments  1 to drain (4 B), 4 to move

NODE / DRIVE  STATE  USED  FREE  SIZE   TIER              ADDRESS
a             up     7 B                gpu (3 B cached)  10.0.0.7:2050
  /nvme0      full   7 B   0 B   4 KiB
b\u{1b}       down   0 B

warning: b\u{1b} is down
undrained: /step-9
";
        assert_eq!(render(&small()), expected);
    }

    #[test]
    fn a_thousand_nodes_fit_one_screen_with_every_kind_of_warning() {
        let mut report = small();
        let node = |index| NodeReport {
            name: format!("gpu-{index}"),
            state: if index < 300 { NodeState::Down } else { NodeState::Up },
            ..small().nodes.remove(0)
        };
        report.nodes = (0..1000).map(node).collect();
        report.warnings = (0..300).map(|index| format!("Node {:?} is down.", format!("\"{index}"))).collect();
        report.warnings.push("The metadata disk is full.".into());
        report.lost_files = vec!["/lost".into(); 1000];
        let text = render(&report);
        for part in ["gpu   300 down, 700 up", "(299 more like this)", "disk is full", "lost: /lost", SEE_ALL]
        {
            assert!(text.contains(part) && height(&text) <= SCREEN_LINES, "{part}\n{text}");
        }
        assert_eq!(render_all(&report).matches("gpu-").count(), 1000);

        report.warnings = (0..50).map(|index| format!("{index} {}", "long ".repeat(30))).collect();
        let text = render(&report);
        assert!(text.contains("left out") && height(&text) <= SCREEN_LINES, "{text}");
    }
}
