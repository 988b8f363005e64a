//! Nodes in a scratch directory, each on addresses of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A timeout that only ends a hang. No test depends on how fast anything is.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// A free port on a random loopback host, where no other test and no outgoing connection will take it.
pub fn free_address() -> SocketAddr {
    let mut host = [127; 4];
    host[1..].fill_with(|| rand::random_range(1..255));
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

pub fn connect(address: SocketAddr) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

/// The status code and the whole response, or `None` if nothing answers.
pub fn http_get(address: SocketAddr, path: &str) -> Option<(u16, String)> {
    let mut stream = connect(address).ok()?;
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").as_bytes())
        .ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    Some((response.split(' ').nth(1)?.parse().ok()?, response))
}

pub fn is_empty(directory: &Path) -> bool {
    fs::read_dir(directory).unwrap().next().is_none()
}

pub fn fanfs() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fanfs"));
    command.env_remove("FANFS_CONFIG").env_remove("RUST_LOG");
    // Without keys, an S3 client would ask the cloud's metadata service for some.
    command.env("AWS_ACCESS_KEY_ID", "test").env("AWS_SECRET_ACCESS_KEY", "test");
    // As on a machine without CA certificates, where an `http://` endpoint must still work.
    command.env("SSL_CERT_FILE", "/dev/null").env_remove("SSL_CERT_DIR");
    command
}

/// A running program, killed when dropped.
pub struct Process {
    child: Child,
    output: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = tempfile::tempdir().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap();
        Self { child, output }
    }

    fn output(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(name)).unwrap()).into_owned()
    }

    fn wait(&mut self) -> ExitStatus {
        until("the program ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Waits for the program to end, whether it succeeds or fails.
    pub fn ends(mut self) {
        self.wait();
    }

    /// Waits for the program to succeed, and returns its standard output.
    pub fn succeeds(mut self) -> String {
        let status = self.wait();
        assert!(status.success(), "{status}");
        self.output("stdout")
    }

    /// Waits for the program to fail by its own choice, with each of `words` in its message. Returns its standard
    /// output.
    pub fn fails_with(mut self, words: &[&str]) -> String {
        let (status, message) = (self.wait(), self.output("stderr"));
        assert!(status.code().is_some_and(|code| code != 0) && !message.contains("panicked"), "{status}");
        for word in words {
            assert!(message.contains(word), "the message lacks {word:?}");
        }
        self.output("stdout")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn log(&self) -> String {
        self.output("stderr")
    }

    pub fn has_logged(&self, words: &str) -> bool {
        self.log().contains(words)
    }

    pub fn stop_with(self, signal: Signal) {
        self.signal(signal);
        self.succeeds();
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- process {} wrote:\n{}", self.child.id(), self.output("stderr"));
        }
    }
}

/// The scratch directory of one cluster, with its secret.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        fs::write(home.path("secret"), "the secret of a cluster under test").unwrap();
        home
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn metadata_server(&self, name: &str) -> Node {
        self.node(name, "mds", json!({"store": name, "policies": [{"path": "/", "copies": 1}]}))
    }

    pub fn data_server(&self, name: &str, mds: &Node) -> Node {
        self.node(name, "ds", json!({"join": [mds.admin], "drives": [name]}))
    }

    fn node(&self, name: &str, role: &str, mut settings: Value) -> Node {
        let (admin, listen, directory) = (free_address(), free_address(), self.path(name));
        fs::create_dir(&directory).unwrap();
        settings["listen"] = json!(listen);
        let config = json!({"name": name, "secret_file": "secret", "admin": admin, role: settings});
        Node { admin, listen, directory, config }
    }
}

pub struct Node {
    pub admin: SocketAddr,
    pub listen: SocketAddr,
    /// The node's store or drive.
    pub directory: PathBuf,
    pub config: Value,
}

impl Node {
    pub fn write_config(&self) -> PathBuf {
        let file = self.directory.with_extension("yaml");
        fs::write(&file, format!("{:#}", self.config)).unwrap();
        file
    }

    pub fn command(&self, words: &[&str]) -> Process {
        Process::spawn(fanfs().args(words).arg("--config").arg(self.write_config()))
    }

    pub fn spawn(&self) -> Process {
        self.command(&["serve"])
    }

    pub fn start(&self) -> Process {
        let mut process = self.spawn();
        until("the node is ready", || {
            assert_eq!(process.child.try_wait().unwrap(), None, "the node has ended");
            self.is_ready()
        });
        process
    }

    pub fn is_ready(&self) -> bool {
        matches!(http_get(self.admin, "/ready"), Some((200, _)))
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.command(&["status", "--json"]).succeeds()).unwrap()
    }

    /// Waits until `status` lists exactly these data servers, each as `name:state`, and returns that very
    /// report: on a busy machine a node may be late with a heartbeat, and be down in the next.
    pub fn await_nodes(&self, wanted: &[&str]) -> Value {
        let mut status = Value::Null;
        until(&format!("the nodes are {wanted:?}"), || {
            status = self.status();
            let brief = |node: &Value| format!("{}:{}", node["name"], node["state"]).replace('"', "");
            let mut nodes: Vec<_> = status["nodes"].as_array().unwrap().iter().map(brief).collect();
            nodes.sort();
            nodes == wanted
        });
        status
    }
}
