//! The manual and the man page, checked against the program and against each other.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fanfs_testkit::fields::Names;

use crate::harness::{Home, Process};
use crate::names::{add_keys, pinned};

/// The man page's sections that list keys, each with the prefix that its keys have in `names.txt`.
const KEY_SECTIONS: [(&str, &str); 6] = [
    ("TOP LEVEL", ""),
    ("MDS", "mds."),
    ("MDS.EXPORTS", "mds.exports[]."),
    ("MDS.POLICIES", "mds.policies[]."),
    ("MDS.BUCKETS", "mds.buckets.*."),
    ("DS", "ds."),
];

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The man page is made from the configuration reference, so this checks both.
#[test]
fn the_man_page_has_exactly_the_keys_that_the_program_accepts() {
    let page = Process::spawn(&mut Command::new("packaging/make-man")).succeeds();
    let mut documented = Names::new();
    for (title, prefix) in KEY_SECTIONS {
        let (_, rest) = page.split_once(&format!("\n.SH {title}\n")).expect(title);
        let (section, _) = rest.split_once("\n.SH ").expect(title);
        for entry in section.split(".TP\n\\fB").skip(1) {
            let (key, _) = entry.split_once("\\fR\n").expect(entry);
            assert!(documented.insert(format!("key {prefix}{key}")), "{prefix}{key} is listed twice");
        }
    }
    let mut accepted = Names::new();
    add_keys(&mut accepted, &Home::new());
    assert_eq!(Vec::from_iter(accepted.difference(&documented)), [""; 0], "these are not documented");
    assert_eq!(Vec::from_iter(documented.difference(&accepted)), [""; 0], "these do not exist");
}

#[test]
fn the_reference_names_every_command_metric_and_alert() {
    let (commands, metrics) = (read("docs/reference/commands.md"), read("docs/reference/metrics.md"));
    for name in pinned() {
        match name.split(' ').collect::<Vec<_>>()[..] {
            ["command", "fanfs", command] if !command.starts_with('-') => {
                let is_named = ['`', ' '].iter().any(|end| commands.contains(&format!("`{command}{end}")));
                assert!(is_named, "{command}");
            }
            ["metric", series] => {
                let histogram = ["_bucket", "_count", "_sum"].iter().find_map(|end| series.strip_suffix(end));
                assert!(metrics.contains(&format!("`{}`", histogram.unwrap_or(series))), "{series}");
            }
            _ => {}
        }
    }
    let rules = read("config/monitoring/alerts.yml");
    let alerts = Vec::from_iter(rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")));
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(metrics.contains(&format!("`{alert}`")), "{alert}");
    }
}

/// The Markdown files at or below `path`.
fn pages(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() {
        path.read_dir().unwrap().flat_map(|entry| pages(entry.unwrap().path())).collect()
    } else if path.extension().is_some_and(|ending| ending == "md") {
        vec![path]
    } else {
        Vec::new()
    }
}

/// A page without its code blocks, in which `#` begins no heading.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Path) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        anchors.push(anchor);
    }
    anchors
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let tops = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs"];
    let (mut checked, mut broken) = (0, Vec::new());
    for page in tops.into_iter().flat_map(|top| pages(top.into())) {
        for rest in prose(&page).split("](").skip(1).filter(|rest| !rest.starts_with("https://")) {
            let (link, _) = rest.split_once(')').expect(rest);
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !anchors(&target).iter().any(|it| it == anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 100, "only {checked} links were found");
    assert_eq!(broken, [""; 0]);
}
