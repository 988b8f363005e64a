//! Damaged configuration files.

use std::fs;

use fanfs_layout::Secret;
use fanfs_rt::rng::pick;
use fanfs_testkit::fuzz::{damaged, rounds};

use crate::Config;

#[test]
fn configurations() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("secret"), [b's'; Secret::BYTES_MIN]).unwrap();
    let mut files: Vec<_> =
        fs::read_dir("../../config").unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|ending| ending == "yaml"));
    files.sort();
    let without_comments = |file| {
        let text = fs::read_to_string(file).unwrap().replace("/etc/fanfs/", "");
        text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with('#')).collect::<String>()
    };
    let (examples, file): (Vec<_>, _) =
        (files.iter().map(without_comments).collect(), home.path().join("file"));
    rounds(500, |_| {
        fs::write(&file, damaged(pick(&examples).as_bytes())).unwrap();
        if let Err(fault) = Config::load(&file) {
            let message = fault.to_string();
            assert_eq!(message.matches(char::is_control).collect::<String>(), "\n", "{message}");
        }
    });
}
