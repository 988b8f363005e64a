//! Holds the crates to their layers, and keeps the code under test the same as the code that is released.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// From the bottom. A crate may depend only on those of earlier rows, so the two servers know nothing of each other.
const LAYERS: &[&[&str]] = &[
    &["fanfs-rt", "fanfs-xdr"],
    &["fanfs-layout", "fanfs-rpc", TEST_KIT],
    &["fanfs-control"],
    &["fanfs-config"],
    &["fanfs-remote", "fanfs-store"],
    &["fanfs-ds", "fanfs-mds"],
    &["fanfs", "fanfs-sim"],
];
/// The tests of any layer may use it, and nothing else may.
const TEST_KIT: &str = "fanfs-testkit";
/// Only data servers reach buckets and imported directories, and only the metadata server has a store.
const FORBIDDEN: [(&str, &str); 2] = [("fanfs-mds", "fanfs-remote"), ("fanfs-ds", "fanfs-store")];
/// The directories in which constants may still differ under test.
const EXEMPT: [&str; 2] = ["src/mds", "src/store"];

/// Every declared dependency of one of our crates, with that crate's name.
fn dependencies() -> Vec<(String, Value)> {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut all = Vec::new();
    for package in metadata["packages"].as_array().unwrap() {
        for dependency in package["dependencies"].as_array().unwrap() {
            all.push((package["name"].as_str().unwrap().to_owned(), dependency.clone()));
        }
    }
    all
}

fn layer(name: &str) -> usize {
    LAYERS.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("{name} is in no layer"))
}

fn sources(path: &Path, found: &mut Vec<PathBuf>) {
    if path.is_dir() {
        for entry in path.read_dir().unwrap() {
            sources(&entry.unwrap().path(), found);
        }
    } else if path.extension().is_some_and(|ending| ending == "rs") {
        found.push(path.to_owned());
    }
}

#[test]
fn crates_depend_only_on_lower_layers() {
    let mut checked = 0;
    for (user, dependency) in dependencies().iter().filter(|(_, dependency)| dependency["path"].is_string()) {
        let used = dependency["name"].as_str().unwrap();
        let is_allowed = match used {
            TEST_KIT => dependency["kind"] == "dev",
            _ => layer(used) < layer(user) && !FORBIDDEN.contains(&(user, used)),
        };
        assert!(is_allowed, "{user} must not depend on {used}");
        checked += 1;
    }
    assert!(checked > 40, "only {checked} dependencies were found");
}

#[test]
fn only_tests_ask_for_the_features_of_simulations() {
    for (user, dependency) in dependencies().iter().filter(|(_, dependency)| dependency["kind"] != "dev") {
        let features = dependency["features"].as_array().unwrap();
        assert!(!features.iter().any(|name| name == "sim" || name == "test-util"), "{user}: {dependency}");
    }
}

/// Tests may add code. They must not replace any, or reach into another crate's files.
#[test]
fn no_code_differs_under_test() {
    let forms =
        ["cfg!(test", "cfg!(any(test", "cfg!(feature", "cfg!(not(", "cfg(not(test", "cfg(not(any(test"];
    let mut files = Vec::new();
    sources(Path::new("src"), &mut files);
    files.retain(|file| !EXEMPT.iter().any(|directory| file.starts_with(directory)));
    assert!(files.len() > 200, "only {} files were found", files.len());
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        for form in forms.into_iter().chain(["cfg(not(feature", "#[path"]) {
            assert!(!text.contains(form), "{} has `{form}`", file.display());
        }
    }
}
