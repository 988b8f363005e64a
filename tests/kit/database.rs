//! Debian's PostgreSQL server in a scratch directory, on a loopback address of its own.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// The user that runs the server, which refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Database {
    pub address: SocketAddr,
    home: TempDir,
}

fn tools() -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let servers =
        versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists());
    servers.max().expect("these tests need Debian's package postgresql, which scripts/test installs")
}

impl Database {
    #[expect(clippy::new_without_default, reason = "it starts a server")]
    pub fn new() -> Self {
        let database = Self::blank();
        database.run("initdb", &["--no-sync", "--no-locale", "--auth=trust", "--username=fanfs"]);
        database.start();
        database
    }

    /// A server that has no files yet.
    pub fn blank() -> Self {
        let mut host = [127; 4];
        host[1..].fill_with(|| rand::random_range(1..255));
        let address = TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap();
        let home = tempfile::tempdir().unwrap();
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self { address, home }
    }

    /// The directory with the socket, and with the server's files in `data`.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn url(&self) -> String {
        format!("postgresql://fanfs@{}/postgres", self.address)
    }

    pub fn start(&self) {
        let (host, port, home) = (self.address.ip(), self.address.port(), self.home().display());
        let options = format!("-h {host} -p {port} -k {home} -c shared_buffers=16MB");
        self.run("pg_ctl", &["start", "--log=log", "--options", &options]);
    }

    /// Stops the server without a checkpoint.
    pub fn crash(&self) {
        self.run("pg_ctl", &["stop", "--mode=immediate"]);
    }

    /// Runs a program as the server's user, and returns what it printed.
    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).output().unwrap();
        let log = fs::read_to_string(self.home().join("log")).unwrap_or_default();
        assert!(output.status.success(), "{program} {arguments:?}: {output:?}\n{log}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Runs a statement, and returns its rows as text.
    pub fn sql(&self, statement: &str) -> String {
        let (home, port) = (self.home().to_str().unwrap(), self.address.port().to_string());
        self.run("psql", &["-XAt", "-h", home, "-p", &port, "-U", "fanfs", "-c", statement, "postgres"])
    }

    /// Makes `NAME.crt` and `NAME.key`.
    pub fn certify(&self, name: &str, more: &str) {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
        let words = format!("req -x509 {key} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}");
        self.run("openssl", &words.split_whitespace().collect::<Vec<_>>());
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.home()).env_clear().env("PGDATA", "data");
        command.env("PATH", format!("{}:/usr/bin:/bin", tools().display()));
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // It may have stopped already.
        let _ = self.command("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}
