//! Who shares the store, as each of them last wrote. It serves `status` and redirection; safety needs none of it.

use std::convert::Infallible;
use std::time::Duration;

use fanfs_control::reports::MetadataServerState;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::connection::{Connection, Dialer, Fault};

const INTERVAL: Duration = Duration::from_millis(500);

/// A server that has been silent for a day is forgotten.
const ANNOUNCE: &str = "
    WITH forgotten AS (
        DELETE FROM fanfs_servers WHERE seen_at < now() - interval '1 day' AND (name, admin) <> ($1, $2)
    )
    INSERT INTO fanfs_servers VALUES ($1, $2, $3, $4, now())
    ON CONFLICT (name, admin) DO UPDATE SET policies = $3, exports = $4, seen_at = now()";
const LIST: &str = "
    SELECT server.name, server.admin, policies, exports, seen_at > now() - interval '5s',
        owner IS NOT NULL AND (server.name, server.admin) = (lease.name, lease.admin)
            AND renewed_at > now() - interval '3s'
    FROM fanfs_servers AS server, fanfs_lease AS lease ORDER BY 1, 2 LIMIT 256";
const RISKS: &str = "
    SELECT current_setting('fsync') = 'off',
        current_setting('synchronous_standby_names') = '' AND EXISTS (SELECT FROM pg_stat_replication)";
const RISK_WARNINGS: [&str; 2] = [
    "The database runs without fsync: a power cut can destroy the metadata.",
    "The database has replicas but none is synchronous: a failover can lose acknowledged changes.",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    /// The admin address, as `host:port`.
    pub admin: String,
    /// Digests of the settings that all must share.
    pub policies: String,
    pub exports: String,
}

#[derive(Clone, Default)]
pub struct Roster {
    pub members: Vec<(Member, MetadataServerState)>,
    /// The warnings about the database.
    pub warnings: Vec<String>,
}

pub async fn attend(dialer: &Dialer, member: &Mutex<Member>, roster: &Mutex<Roster>) -> Infallible {
    loop {
        let Err(fault) = attend_on_one_connection(dialer, member, roster).await;
        let warnings = vec![format!("The database cannot be used: {fault}.")];
        *roster.lock() = Roster { members: Vec::new(), warnings };
        sleep(INTERVAL).await;
    }
}

async fn attend_on_one_connection(
    dialer: &Dialer,
    member: &Mutex<Member>,
    roster: &Mutex<Roster>,
) -> Result<Infallible, Fault> {
    let mut connection = dialer.connect().await?;
    super::make_tables(&mut connection).await?;
    loop {
        let member = member.lock().clone();
        connection.query(ANNOUNCE, &[&member.name, &member.admin, &member.policies, &member.exports]).await?;
        let read = read(&mut connection).await?;
        *roster.lock() = read;
        sleep(INTERVAL).await;
    }
}

async fn read(connection: &mut Connection) -> Result<Roster, Fault> {
    let mut roster = Roster::default();
    for row in connection.query(LIST, &[]).await? {
        let text = |index| row.try_get::<_, String>(index);
        let member = Member { name: text(0)?, admin: text(1)?, policies: text(2)?, exports: text(3)? };
        let state = match (row.try_get(4)?, row.try_get(5)?) {
            (_, true) => MetadataServerState::Active,
            (true, false) => MetadataServerState::Standby,
            (false, false) => MetadataServerState::Down,
        };
        roster.members.push((member, state));
    }
    for row in connection.query(RISKS, &[]).await? {
        for (index, warning) in RISK_WARNINGS.into_iter().enumerate() {
            if row.try_get(index)? {
                roster.warnings.push(warning.to_owned());
            }
        }
    }
    Ok(roster)
}
