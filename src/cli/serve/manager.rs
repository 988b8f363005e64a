//! What a node tells systemd (sd_notify(3)). Without a service manager, none of this does anything.

use std::time::Duration;

use futures_util::future::OptionFuture;
use sd_notify::NotifyState;
use tokio::time::{Instant, sleep, timeout};

use super::Roles;

/// How long a node waits to serve before it tells systemd that it has started. A standby may never serve, and nodes
/// start in any order. Neither must fail the unit or hold up a boot.
const PEERS_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!(%error, "cannot notify the service manager");
    }
}

pub fn tell_stopping() {
    tell(NotifyState::Stopping);
}

pub async fn keep_informed(roles: Roles) {
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        let watchdog = sd_notify::watchdog_enabled().map(|limit| feed_watchdog(&roles, limit));
        tokio::join!(report_state(&roles), OptionFuture::from(watchdog));
    }
}

async fn report_state(roles: &Roles) {
    let (mut ready_at_latest, mut told) = (Some(Instant::now() + PEERS_TIMEOUT), "");
    loop {
        let is_serving = roles.are_ready();
        let state = match &roles.mds {
            _ if is_serving => "serving",
            Some(mds) if mds.is_shared() => "standing by",
            _ => "waiting for the metadata server",
        };
        if std::mem::replace(&mut told, state) != state {
            tell(NotifyState::Status(state));
        }
        if ready_at_latest.take_if(|at| is_serving || Instant::now() >= *at).is_some() {
            tell(NotifyState::Ready);
        }
        sleep(LOOK_INTERVAL).await;
    }
}

/// Feeds systemd's watchdog, but only while every thread that serves clients takes on new work. An absent peer or
/// database, or a drive that hangs, does not count: a restart would mend none of them.
async fn feed_watchdog(roles: &Roles, limit: Duration) {
    loop {
        let mds = OptionFuture::from(roles.mds.as_ref().map(|mds| mds.roll_call()));
        let ds = OptionFuture::from(roles.ds.as_ref().map(|ds| ds.roll_call()));
        match tokio::join!(timeout(limit / 2, mds), timeout(limit / 2, ds)) {
            (Ok(_), Ok(_)) => tell(NotifyState::Watchdog),
            (Err(_), _) => tracing::error!("the metadata server's threads do not answer"),
            (_, Err(_)) => tracing::error!("the data server's threads do not answer"),
        }
        sleep(limit / 8).await;
    }
}
