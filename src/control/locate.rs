//! Finding the active one among several metadata servers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::Secret;
use fanfs_xdr::{xdr_struct, xdr_union};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::lookup_host;
use tokio::time::timeout;

use super::{Link, NoHandler};

xdr_struct! {
    pub struct AskRole(pub ());
}

xdr_union! {
    pub enum Role {
        Active = 0,
        /// A standby, with the admin address of the active server if it knows of one.
        Standby { active: Option<String> } = 1,
    }
}

/// The admin addresses that are worth a call, as `host:port`: the active server's alone if one of `targets`
/// is it or knows it. Otherwise those that answer or refuse within `time_limit`, for what they have to say.
pub async fn locate(targets: &[String], secret: &Secret, time_limit: Duration) -> Vec<String> {
    let mut asks = FuturesUnordered::new();
    for target in targets {
        asks.push(async move { (target, timeout(time_limit, ask(target, secret)).await) });
    }
    let (mut prompt, mut hint) = (Vec::new(), None);
    while let Some((target, answer)) = asks.next().await {
        match answer {
            Ok(Some((address, Role::Active))) => return vec![address.to_string()],
            Ok(Some((_, Role::Standby { active }))) => {
                hint = hint.or(active.filter(|active| !targets.contains(active)));
                prompt.insert(0, target.clone());
            }
            Ok(None) => prompt.push(target.clone()),
            Err(_) => {}
        }
    }
    if let Some(hint) = hint
        && let Ok(Some((address, Role::Active))) = timeout(time_limit, ask(&hint, secret)).await
    {
        return vec![address.to_string()];
    }
    if prompt.is_empty() { targets.to_vec() } else { prompt }
}

/// Asks `target` for its role. A name may stand for several servers, and the active one's answer goes before the
/// others'.
async fn ask(target: &str, secret: &Secret) -> Option<(SocketAddr, Role)> {
    let mut asks = FuturesUnordered::new();
    for address in lookup_host(target).await.ok()? {
        asks.push(async move {
            let link = Link::connect(address, secret, Arc::new(NoHandler)).await.ok()?;
            let _closer = link.connection().clone().close_on_drop();
            Some((address, link.call(&AskRole(())).await.ok()?))
        });
    }
    let mut standby = None;
    while let Some(answer) = asks.next().await {
        match answer {
            Some((_, Role::Active)) => return answer,
            _ => standby = standby.or(answer),
        }
    }
    standby
}
