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
/// The modules of the metadata server, from the bottom. One may import only from earlier rows, so there is no circle.
const MDS_LAYERS: &[&[&str]] = &[
    &["error", "limits", "sharded", "queue", "export_id", "acl", "report"],
    &["schema", "groups"],
    &["txn"],
    &["cluster", "namespace"],
    &["objects", "state"],
    &["quota", "policy", "snapshot", "metrics"],
    &["fs"],
    &["io", "shipping", "exports", "activity"],
    &["jobs::mover", "jobs::quota", "jobs::policy", "jobs::snapshot", "jobs::upkeep"],
    &["jobs::import", "jobs::recount"],
    &["jobs::tasks"],
    &["backup"],
    &["status"],
    &["nfs4", "control"],
    &["server"],
    &["leadership", "harness"],
];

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

/// Gives the module that a path begins with, whose parts are divided by `divider`. Each job is one of its own.
fn module_in(path: &str, divider: &str) -> String {
    let is_end = |it: char| !it.is_alphanumeric() && it != '_';
    let names = path.split(divider).map(|part| part.split(is_end).next().unwrap_or_default());
    names.take(if path.starts_with("jobs") { 2 } else { 1 }).collect::<Vec<_>>().join("::")
}

/// Gives the module and the code of each file of the metadata server, without its tests and comments.
fn metadata_server_sources() -> Vec<(PathBuf, String, String)> {
    let mut files = Vec::new();
    sources(Path::new("src/mds"), &mut files);
    files.retain(|file| {
        !file.to_str().unwrap().contains("tests")
            && !file.ends_with("lib.rs")
            && !file.ends_with("jobs/mod.rs")
    });
    let read = |file: PathBuf| {
        let (module, text) = (
            module_in(file.strip_prefix("src/mds").unwrap().to_str().unwrap(), "/"),
            fs::read_to_string(&file).unwrap(),
        );
        let lines = text
            .lines()
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.trim_start().starts_with("//"));
        (file, module, lines.collect::<Vec<_>>().join("\n"))
    };
    files.into_iter().map(read).collect()
}

#[test]
fn the_metadata_servers_modules_import_only_from_lower_layers() {
    let layer = |name: &str| {
        MDS_LAYERS
            .iter()
            .position(|row| row.contains(&name))
            .unwrap_or_else(|| panic!("{name:?} is in no layer"))
    };
    let (mut checked, mut upward) = (0, Vec::new());
    for (file, module, code) in metadata_server_sources() {
        // Either would be a way round this test.
        let reaches_out = file.ends_with("mod.rs")
            && file.parent().unwrap().ends_with(module.replace("::", "/"))
            || !file.to_str().unwrap().contains(&format!("{}/", module.replace("::", "/")));
        assert!(
            !(code.contains("crate::{") || reaches_out && code.contains("super::")),
            "{} must name what it imports by its module",
            file.display()
        );
        for used in
            code.split("crate::").skip(1).map(|path| module_in(path, "::")).filter(|used| *used != module)
        {
            checked += 1;
            if layer(&used) >= layer(&module) {
                upward.push(format!("{} imports {used}", file.display()));
            }
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
    assert_eq!(upward, [""; 0]);
}

/// A method that is added from afar needs no import, so it would hide a dependency.
#[test]
fn the_metadata_servers_types_have_their_methods_in_their_own_modules() {
    let sources = metadata_server_sources();
    let mut checked = 0;
    for (file, module, code) in &sources {
        for header in code.lines().filter(|line| line.starts_with("impl") && !line.contains(" for ")) {
            let generics_end =
                if header.starts_with("impl<") { header.find("> ").unwrap() + 2 } else { "impl ".len() };
            let name = module_in(&header[generics_end..], "::");
            let defines = |code: &str| {
                ["struct", "enum"].iter().any(|kind| {
                    code.split(&format!("{kind} ")).skip(1).any(|rest| module_in(rest, "::") == name)
                })
            };
            assert!(
                sources.iter().any(|(_, other, code)| other == module && defines(code)),
                "{} adds methods to {name}",
                file.display()
            );
            checked += 1;
        }
    }
    assert!(checked > 100, "only {checked} blocks were found");
}

/// Tests may add code. They must not replace any, or reach into another crate's files.
#[test]
fn no_code_differs_under_test() {
    let forms =
        ["cfg!(test", "cfg!(any(test", "cfg!(feature", "cfg!(not(", "cfg(not(test", "cfg(not(any(test"];
    let mut files = Vec::new();
    sources(Path::new("src"), &mut files);

    assert!(files.len() > 200, "only {} files were found", files.len());
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        for form in forms.into_iter().chain(["cfg(not(feature", "#[path"]) {
            assert!(!text.contains(form), "{} has `{form}`", file.display());
        }
    }
}

/// Both draw an order at random, so a seed of the simulation would not replay. `groups` is not simulated.
#[test]
fn the_metadata_server_takes_watches_and_hash_maps_from_its_runtime() {
    for (file, _, code) in metadata_server_sources().iter().filter(|(_, module, _)| module != "groups") {
        for import in ["tokio::sync::watch", "foldhash::Hash", "foldhash::{Hash", "collections::Hash"] {
            assert!(!code.contains(import), "{} imports {import}", file.display());
        }
    }
}
