//! Short tests of the servers and of the mount. Each has a time limit, since a hard mount has none.

use std::fs::{self, OpenOptions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use fanfs_control::activity::{
    BRIEFING_PROCEDURE, BRIEFING_PROGRAM, BRIEFING_VERSION, BriefedServer, Briefing,
};
use fanfs_rpc::net::{self, SourcePort};
use fanfs_rpc::{Connection, Credential, Limits, NoService, Target};
use fanfs_xdr::{Decoder, Encoder, nfs3};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::report::{DataProbe, Reach, ServerProbe};

pub const TIMEOUT: Duration = Duration::from_secs(4);
const REPLY_BYTES_MAX: usize = 4 << 20;
const SERVERS_AT_ONCE: usize = 256;
const METADATA_TRIES: u32 = 5;
const PROBE_BYTES: usize = 1 << 20;

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Starts `work` on a thread, which is left behind if it hangs.
pub fn begin<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> mpsc::Receiver<T> {
    let (sender, outcome) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()).is_ok());
    outcome
}

/// Makes a call, and returns its results and how long it took without connecting.
async fn call(
    address: SocketAddr,
    [program, version, procedure]: [u32; 3],
) -> anyhow::Result<(Decoder, Duration)> {
    let exchange = async {
        let (stream, limits) = (
            net::connect(address, SourcePort::Any).await?,
            Limits::new(REPLY_BYTES_MAX, 4 * REPLY_BYTES_MAX),
        );
        let connection = Connection::start(stream, NoService.into(), limits).close_on_drop();
        let (target, began) =
            (Target { program, version, procedure, credential: Credential::None }, Instant::now());
        Ok((connection.call(&target, Encoder::default()).await?, began.elapsed()))
    };
    timeout(TIMEOUT, exchange).await.map_err(|_| anyhow!("no answer within {} s", TIMEOUT.as_secs()))?
}

pub async fn briefing(server: SocketAddr) -> anyhow::Result<Briefing> {
    Ok(call(server, [BRIEFING_PROGRAM, BRIEFING_VERSION, BRIEFING_PROCEDURE]).await?.0.get()?)
}

async fn data_server(BriefedServer { name, address }: BriefedServer) -> ServerProbe {
    let down = ServerProbe { name, address, state: Reach::Down, latency_ms: None, error: None };
    let Some(address) = address else { return down };
    match call(address, [nfs3::PROGRAM, nfs3::VERSION, nfs3::Procedure::Null as u32]).await {
        Ok((_, took)) => {
            ServerProbe { state: Reach::Reachable, latency_ms: Some(milliseconds(took)), ..down }
        }
        Err(error) => ServerProbe { state: Reach::Unreachable, error: Some(format!("{error:#}")), ..down },
    }
}

pub async fn data_servers(servers: Vec<BriefedServer>) -> Vec<ServerProbe> {
    let mut probes: Vec<_> =
        stream::iter(servers).map(data_server).buffer_unordered(SERVERS_AT_ONCE).collect().await;
    probes.sort_by(|a, b| a.name.cmp(&b.name));
    probes
}

/// Resolves the symbolic links in `path`, and triggers any automount. If that hangs, it only makes `path` absolute.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let given = path.to_owned();
    let real = begin(move || {
        let real = given.canonicalize()?;
        let _ = rustix::fs::statfs(&real);
        Ok(real)
    });
    real.recv_timeout(TIMEOUT).unwrap_or_else(|_| std::path::absolute(path))
}

/// The milliseconds that one call through the mount takes. Linux never answers `statfs` from its cache.
pub fn metadata(directory: &Path) -> Result<f64, String> {
    let directory = directory.to_owned();
    let tries = begin(move || {
        let began = Instant::now();
        (0..METADATA_TRIES).try_for_each(|_| rustix::fs::statfs(&directory).map(drop))?;
        io::Result::Ok(milliseconds(began.elapsed() / METADATA_TRIES))
    });
    let outcome =
        tries.recv_timeout(TIMEOUT).map_err(|_| format!("no answer within {} s", TIMEOUT.as_secs()))?;
    outcome.map_err(|error| error.to_string())
}

fn write_and_read(directory: &Path) -> io::Result<DataProbe> {
    let path = directory.join(format!(".fanfs-doctor-{:016x}", rand::random::<u64>()));
    let mut options = OpenOptions::new();
    options.read(true).write(true).create_new(true).mode(0o600).custom_flags(libc::O_DIRECT);
    let Ok(file) = options.open(&path) else { return Ok(DataProbe::Skipped) };
    // At once, so that nothing stays behind however this ends.
    fs::remove_file(&path)?;
    let (written, mut read) = (vec![0xa5; PROBE_BYTES], vec![0; PROBE_BYTES]);
    let began = Instant::now();
    file.write_all_at(&written, 0)?;
    let wrote = Instant::now();
    file.read_exact_at(&mut read, 0)?;
    if read != written {
        return Err(io::Error::other("other bytes came back than were written"));
    }
    Ok(DataProbe::Done { write_ms: milliseconds(wrote - began), read_ms: milliseconds(wrote.elapsed()) })
}

/// Writes a nameless file past the page cache, and reads it back.
pub fn data(directory: &Path) -> DataProbe {
    let (directory, time_limit) = (directory.to_owned(), 2 * TIMEOUT);
    match begin(move || write_and_read(&directory)).recv_timeout(time_limit) {
        Ok(Ok(probe)) => probe,
        Ok(Err(error)) => DataProbe::Failed { error: error.to_string() },
        Err(_) => DataProbe::Failed { error: format!("no end within {} s", time_limit.as_secs()) },
    }
}
