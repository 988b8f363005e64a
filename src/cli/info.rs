//! `fanfs info`.

use fanfs_control::Query;
use fanfs_control::policy::PolicyReport;
use fanfs_control::reports::{CopyReport, InfoReport, SegmentReport};
use hashlink::LinkedHashMap;

use super::cluster::Options;
use super::output::{headed, size, table};
use super::path::ClusterPath;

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
    let mut facts = vec![
        ["kind".into(), report.kind.clone()],
        ["size".into(), format!("{} ({} bytes)", size(report.size), report.size)],
    ];
    facts.extend(report.stripe.map(|stripe| ["stripe".into(), size(stripe)]));
    facts.extend(report.policy.iter().flat_map(policy_rows));
    let mut text = table(facts);
    if !report.segments.is_empty() {
        let heading = ["OFFSET", "LENGTH", "STATE", "COPIES"];
        text += &format!("\n{}", headed(heading, report.segments.iter().map(segment_row)));
    }
    let pending = pending_rows(&report.segments);
    if !pending.is_empty() {
        text += &format!("\n{}", headed(["SEGMENTS", "PENDING"], pending));
    }
    text
}

fn policy_rows(policy: &PolicyReport) -> Vec<[String; 2]> {
    let PolicyReport { copies, min_copies, write, .. } = policy;
    let mut settings = format!("copies: {copies}, min_copies: {min_copies}, write: {write}");
    let kind = if policy.tier_is_bucket { " (a bucket)" } else { "" };
    settings.extend(policy.tier.as_ref().map(|tier| format!(", tier: {tier}{kind}")));
    settings.extend(policy.cache.as_ref().map(|tier| format!(", cache: {tier}")));
    let mut idle = policy.idle_seconds.map(period);
    if let Some((idle, next)) = idle.as_mut().zip(policy.next_rule_in_seconds) {
        *idle += &format!("; another rule matches in {}", period(next));
    }
    let tags = (!policy.tags.is_empty()).then(|| policy.tags.join(", "));
    let rows = [("idle", idle), ("tags", tags), ("policy", Some(settings))];
    let rules = policy.rules.iter().map(|rule| [format!("rule {}", rule.number), rule.text.clone()]);
    rows.into_iter().filter_map(|(name, value)| Some([name.into(), value?])).chain(rules).collect()
}

/// Writes a period in its two largest units. Days are the largest, as in rules.
fn period(seconds: u64) -> String {
    const DAY: u64 = 24 * 3600;
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        3600..DAY => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d {}h", seconds / DAY, seconds % DAY / 3600),
    }
}

fn segment_row(segment: &SegmentReport) -> [String; 4] {
    let state = if segment.sealed { "sealed" } else { "open" };
    let copies = segment.copies.iter().map(place).reduce(|list, copy| format!("{list}, {copy}"));
    [size(segment.offset), size(segment.length), state.into(), copies.unwrap_or_else(|| "none".into())]
}

fn place(CopyReport { node, tier, drive, cached, .. }: &CopyReport) -> String {
    let node = node.as_ref().map_or(String::new(), |node| format!("{node}:"));
    format!("{node}{drive} ({tier}{})", if *cached { ", cached" } else { "" })
}

/// The rows for the segments' pending work: each distinct message, with the number of segments that have it.
fn pending_rows(segments: &[SegmentReport]) -> Vec<[String; 2]> {
    let mut counts = LinkedHashMap::<_, u64>::new();
    for sentence in segments.iter().flat_map(|segment| &segment.pending) {
        match counts.get_mut(sentence) {
            Some(count) => *count += 1,
            None => _ = counts.insert(sentence, 1),
        }
    }
    counts.into_iter().map(|(sentence, count)| [count.to_string(), sentence.clone()]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_report_becomes_a_table() {
        let json = r#"{"kind": "file", "size": 2097157, "stripe": 2097152, "segments": [
            {"offset": 0, "length": 2097152, "sealed": true, "pending": ["Move it."], "copies": [
                {"node": "a", "tier": "gpu", "drive": "/nvme0", "cached": true},
                {"node": null, "tier": "cold", "drive": "s3://b/p"}]},
            {"offset": 2097152, "length": 5, "sealed": false, "copies": [], "pending": ["Seal it.", "Move it."]}],
            "policy": {"rules": [{"number": 2, "text": "{tier: cold}"}], "copies": 2, "min_copies": 1, "tier": "cold",
                "tier_is_bucket": true, "cache": "gpu", "write": "local", "tags": ["hot", "\u001b[2J"],
                "idle_seconds": 7500, "next_rule_in_seconds": 90000}}"#;
        let expected = r"kind    file
size    2.0 MiB (2097157 bytes)
stripe  2 MiB
idle    2h 5m; another rule matches in 1d 1h
tags    hot, \u{1b}[2J
policy  copies: 2, min_copies: 1, write: local, tier: cold (a bucket), cache: gpu
rule 2  {tier: cold}

OFFSET  LENGTH  STATE   COPIES
0 B     2 MiB   sealed  a:/nvme0 (gpu, cached), s3://b/p (cold)
2 MiB   5 B     open    none

SEGMENTS  PENDING
2         Move it.
1         Seal it.
";
        assert_eq!(super::render(&serde_json::from_str(json).unwrap()), expected);
    }
}
