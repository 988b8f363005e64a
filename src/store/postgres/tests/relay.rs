//! A network between a server and its database that can stall, or delay or break a connection at a chosen statement.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::{Database, THREAD, wait};

/// A statement whose sender has lost the connection, and which the database has yet to get.
pub struct Caught {
    bytes: Vec<u8>,
    database: TcpStream,
}

impl Caught {
    /// Returns once the database has finished with it.
    pub async fn deliver(mut self) {
        self.database.write_all(&self.bytes).await.unwrap();
        let mut answer = Vec::new();
        while !answer.ends_with(b"Z\0\0\0\x05I") {
            answer.push(self.database.read_u8().await.unwrap());
        }
    }
}

/// A delayed statement goes on when this is dropped.
pub type Resume = oneshot::Sender<()>;

#[derive(Default)]
struct Rules {
    is_stalled: watch::Sender<bool>,
    trap: Mutex<Option<(&'static str, oneshot::Sender<Caught>)>>,
    delay: Mutex<Option<(&'static str, oneshot::Sender<Resume>)>>,
}

pub struct Relay {
    pub url: String,
    rules: Arc<Rules>,
    _task: JoinSet<()>,
}

impl Relay {
    pub fn to(database: &Database) -> Self {
        let (target, rules) = (database.address, Arc::<Rules>::default());
        let listener = wait(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("postgresql://fanfs@{}/postgres?sslmode=disable", listener.local_addr().unwrap());
        let (mut task, shared) = (JoinSet::new(), rules.clone());
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(carry(client, target, shared.clone()));
            }
        };
        task.spawn_on(accept, THREAD.handle());
        Self { url, rules, _task: task }
    }

    pub fn set_stalled(&self, is_stalled: bool) {
        self.rules.is_stalled.send_replace(is_stalled);
    }

    /// Delays the next short statement that has `marker` in it, and no other connection.
    pub fn delay(&self, marker: &'static str) -> oneshot::Receiver<Resume> {
        let (sender, receiver) = oneshot::channel();
        *self.rules.delay.lock() = Some((marker, sender));
        receiver
    }

    /// Catches the next short statement that has `marker` in it, and stalls.
    pub fn catch(&self, marker: &'static str) -> oneshot::Receiver<Caught> {
        let (sender, receiver) = oneshot::channel();
        *self.rules.trap.lock() = Some((marker, sender));
        receiver
    }
}

async fn carry(mut client: TcpStream, target: SocketAddr, rules: Arc<Rules>) -> io::Result<()> {
    let mut database = TcpStream::connect(target).await?;
    loop {
        let (mut up, mut down) = (Vec::with_capacity(1 << 16), Vec::with_capacity(1 << 16));
        let count = tokio::select! {
            count = client.read_buf(&mut up) => count?,
            count = database.read_buf(&mut down) => count?,
        };
        if count == 0 {
            return Ok(());
        }
        let trap = rules.trap.lock().take_if(|(marker, _)| String::from_utf8_lossy(&up).contains(*marker));
        if let Some((_, catcher)) = trap {
            rules.is_stalled.send_replace(true);
            let _ = catcher.send(Caught { bytes: up, database });
            return Ok(());
        }
        let delay = rules.delay.lock().take_if(|(marker, _)| String::from_utf8_lossy(&up).contains(*marker));
        if let Some((_, waiter)) = delay {
            let (resume, resumed) = oneshot::channel();
            let _ = waiter.send(resume);
            let _ = resumed.await;
        }
        rules.is_stalled.subscribe().wait_for(|is_stalled| !is_stalled).await.unwrap();
        database.write_all(&up).await?;
        client.write_all(&down).await?;
    }
}
