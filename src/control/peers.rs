//! NFSv3 calls from one server to a data server, on connections that carry nothing else.

use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::LEASE;
use crate::chance::HashMap;
use crate::rpc::net::{self, SourcePort};
use crate::rpc::{Connection, Credential, Limits, NoService, Target};
use crate::xdr::nfs3::{self, Procedure, Reply, Results};
use crate::xdr::{Decoder, Encoder};

/// The largest transfer, with its headers.
const RECORD_BYTES_MAX: usize = (1 << 20) + 4096;
const BUDGET_BYTES: usize = 128 << 20;

pub struct Peers {
    connections: Mutex<HashMap<SocketAddr, Connection>>,
    limits: Limits,
    call_timeout: Duration,
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.connections.get_mut().values().for_each(Connection::close);
    }
}

impl Peers {
    pub fn new(call_timeout: Duration) -> Self {
        Self {
            connections: Mutex::default(),
            limits: Limits::new(RECORD_BYTES_MAX, BUDGET_BYTES),
            call_timeout,
        }
    }

    async fn connection(&self, address: SocketAddr) -> Option<Connection> {
        if let Some(open) = self.connections.lock().get(&address).filter(|open| !open.is_closed()) {
            return Some(open.clone());
        }
        let stream = timeout(LEASE, net::connect(address, SourcePort::Any)).await.ok()?.ok()?;
        let mut connections = self.connections.lock();
        connections.retain(|_, connection| !connection.is_closed());
        let start = || Connection::start(stream, NoService.into(), self.limits.clone());
        Some(connections.entry(address).or_insert_with(start).clone())
    }

    /// `None` if there was no answer.
    pub async fn call<T: Results>(
        &self,
        address: SocketAddr,
        procedure: Procedure,
        arguments: Encoder,
    ) -> Option<Reply<T>> {
        let connection = self.connection(address).await?;
        let answer = timeout(self.call_timeout, call_nfs3(&connection, procedure, arguments)).await;
        answer.inspect_err(|_| connection.close()).ok()??.get().ok()
    }
}

/// The results, or `None` if the connection closes first.
pub async fn call_nfs3(connection: &Connection, procedure: Procedure, arguments: Encoder) -> Option<Decoder> {
    let (program, version, procedure) = (nfs3::PROGRAM, nfs3::VERSION, procedure as u32);
    connection
        .call(&Target { program, version, procedure, credential: Credential::None }, arguments)
        .await
        .ok()
}
