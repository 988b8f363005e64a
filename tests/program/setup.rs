//! `init`, the man pages and completions, and what a node tells systemd.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Home, Node, Process, TIMEOUT, fanfs, free_address, until};

fn init(directory: &Path, options: &str) -> Process {
    Process::spawn(fanfs().arg("init").arg(directory).args(options.split(' ')))
}

#[test]
fn what_init_writes_makes_a_healthy_cluster_and_is_never_overwritten() {
    let home = Home::new();
    let (directory, [a, b]) = (home.path("cluster"), [(); 2].map(|()| free_address().ip()));
    let store = home.path("a: #store").display().to_string();
    let mut command = fanfs();
    command.arg("init").arg(&directory).args(["--store", &store]);
    command.args(format!("--mds {a} --ds {a},{b} --drive /nvme0 --allow 10.0.0.0/16,{a}").split(' '));
    assert!(Process::spawn(&mut command).succeeds().contains(&format!("mount -t nfs -o vers=4.2 {a}:/")));
    assert_eq!(fs::metadata(&directory).unwrap().permissions().mode() & 0o077, 0);

    let secret = directory.join(format!("{a}/secret"));
    let before = fs::read(&secret).unwrap();
    Process::spawn(&mut command).fails_with(&["exists"]);
    assert_eq!(fs::read(&secret).unwrap(), before);

    let file = |host| directory.join(format!("{host}/fanfs.yaml"));
    let _nodes = [a, b].map(|host| {
        // On one machine, the two would share their name and their drive.
        let drive = home.path(&host.to_string());
        fs::create_dir(&drive).unwrap();
        let text = fs::read_to_string(file(host)).unwrap().replace("/nvme0", drive.to_str().unwrap());
        fs::write(file(host), format!("{text}name: node-{host}\n")).unwrap();
        Process::spawn(fanfs().args(["serve", "--config"]).arg(file(host)))
    });
    until("both nodes are up", || {
        let answer = fanfs().args(["status", "--json", "--config"]).arg(file(b)).output().unwrap();
        serde_json::from_slice::<Value>(&answer.stdout)
            .is_ok_and(|status| status["health"] == "ok" && status["nodes"][1]["state"] == "up")
    });
}

#[test]
fn the_service_can_read_what_init_writes_under_any_umask() {
    let home = Home::new();
    let script = "umask 077; exec \"$0\" init 'my cluster' --mds 127.0.0.1 --ds 127.0.0.1 --drive /a --allow 127.0.0.1";
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(fanfs().get_program()).current_dir(home.path(""));
    assert!(Process::spawn(&mut shell).succeeds().contains("scp -p 'my cluster'/127.0.0.1/* "));
    for name in ["secret", "fanfs.yaml"] {
        let file = home.path("my cluster/127.0.0.1").join(name);
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn init_leaves_nothing_behind_a_mistake() {
    let home = Home::new();
    let directory = home.path("cluster");
    for (options, fault) in [
        ("--ds 10.0.0.2,10.0.0.2 --drive /a", "a machine twice"),
        ("--ds gpu-07 --drive /a", "IP address"),
        ("--ds 10.0.0.2 --drive a", "full path"),
        ("--ds 10.0.0.2 --drive /a,/a/", "a directory twice"),
        ("--ds 10.0.0.2 --drive /a --store mysql://db", "there is no"),
    ] {
        init(&directory, &format!("--mds 10.0.0.1 --allow 10.0.0.0/16 {options}")).fails_with(&[fault]);
        assert!(!directory.exists(), "{options}");
    }
}

#[test]
fn man_pages_and_completions_cover_the_commands() {
    let home = Home::new();
    Process::spawn(fanfs().arg("man").arg(home.path("man1"))).succeeds();
    for (page, word) in [("fanfs.1", "serve"), ("fanfs-init.1", "drive"), ("fanfs-config-check.1", "FILE")] {
        assert!(fs::read_to_string(home.path("man1").join(page)).unwrap().contains(word), "{page}");
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(Process::spawn(fanfs().args(["completions", shell])).succeeds().contains("undrain"));
    }
}

/// Starts a node as systemd would, and gives a function that waits for its next message but for `skipped`.
fn supervised(node: &Node) -> (Process, impl Fn(&str) -> String + use<>) {
    let path = node.directory.with_extension("socket");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut command = fanfs();
    command.args(["serve", "--config"]).arg(node.write_config());
    let process = Process::spawn(command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "8000000"));
    let next = move |skipped: &str| loop {
        let mut buffer = [0; 256];
        let length = socket.recv(&mut buffer).unwrap();
        let message = str::from_utf8(&buffer[..length]).unwrap().trim();
        if !message.starts_with(skipped) {
            return message.to_owned();
        }
    };
    (process, next)
}

#[test]
fn systemd_hears_of_readiness_life_and_the_end() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let (process, next) = supervised(&home.data_server("ds", &mds));
    assert_eq!(next("WATCHDOG"), "STATUS=waiting for the metadata server");
    assert_eq!(next("STATUS"), "WATCHDOG=1", "an absent peer is no reason for a restart");

    let _mds = mds.start();
    let mut messages = [next("WATCHDOG"), next("WATCHDOG")];
    messages.sort();
    assert_eq!(messages, ["READY=1", "STATUS=serving"]);
    process.signal(Signal::TERM);
    until("it says that it stops", || next("WATCHDOG") == "STOPPING=1");
    process.succeeds();
}
