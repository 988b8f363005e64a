//! A store in PostgreSQL, which several servers share. The one that holds the [`Lease`] may open it.
//!
//! | Table | Holds |
//! |---|---|
//! | `fanfs_rows` | The keys and values, as of the last checkpoint. |
//! | `fanfs_journal` | The commits since then: see [`journal`]. |
//! | `fanfs_head` | Who may commit. Every commit locks it, and none changes it. |
//! | `fanfs_lease` | The holder's beat, apart from the head so that no commit delays it. |
//! | `fanfs_servers` | The [`Roster`]. |

mod channel;
mod connection;
mod engine;
mod journal;
mod lease;
mod roster;
#[cfg(test)]
pub mod tests;
mod tls;

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use fanfs_config::PostgresUrl;
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use self::connection::{Connection, Dialer, Fault};
pub use self::lease::{Lease, Rival};
pub use self::roster::{Member, Roster};
use super::{FORMAT_VERSION, StoreError};

/// The thread that runs the lease holder's connections, so that no load on the others delays a renewal.
static THREAD: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("postgres").enable_all().build().expect("a thread can be started")
});

pub struct SharedStore {
    dialer: Arc<Dialer>,
    member: Mutex<Member>,
    roster: Mutex<Roster>,
}

impl SharedStore {
    /// Reads the certificates, and does not connect yet.
    pub fn new(url: &PostgresUrl, member: Member) -> anyhow::Result<Self> {
        let dialer = Dialer::new(url).context("cannot set up TLS for the database")?;
        Ok(Self { dialer: dialer.into(), member: member.into(), roster: Mutex::default() })
    }

    pub fn member(&self) -> Member {
        self.member.lock().clone()
    }

    /// Has the roster show these digests for this server.
    pub fn announce(&self, policies: String, exports: String) {
        let member = &mut *self.member.lock();
        (member.policies, member.exports) = (policies, exports);
    }

    /// Makes the tables if they are missing.
    pub async fn campaign(&self, rival: Rival) -> Result<Lease, StoreError> {
        lease::campaign(self.dialer.clone(), self.member(), rival).await
    }

    /// Keeps this server on the roster, and [`Self::roster`] fresh.
    pub async fn attend(&self) -> Infallible {
        roster::attend(&self.dialer, &self.member, &self.roster).await
    }

    pub fn roster(&self) -> Roster {
        self.roster.lock().clone()
    }
}

/// The admin address of the server that holds the lease, if the database tells.
pub async fn lease_holder(url: &PostgresUrl) -> Option<String> {
    let mut connection = Dialer::new(url).ok()?.connect().await.ok()?;
    let rows = connection.query("SELECT admin FROM fanfs_lease WHERE owner IS NOT NULL", &[]).await.ok()?;
    rows.first()?.try_get(0).ok()
}

/// Servers that start together take turns at creating tables.
const CREATION_LOCK: &str = "SELECT pg_advisory_xact_lock(hashtext('fanfs'))";
/// The schema that has the store, whether this role may create tables there, and the role. Both names are quoted.
const FIND_STORE: &str = "
    SELECT relnamespace::regnamespace::text, has_schema_privilege(relnamespace, 'CREATE'), quote_ident(current_user)
    FROM pg_class WHERE oid = to_regclass('fanfs_head')";

fn journal_script(table: &str) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {table} (number bigint PRIMARY KEY, is_checkpoint boolean NOT NULL,
            deleted bytea[] NOT NULL DEFAULT '{{}}', keys bytea[] NOT NULL DEFAULT '{{}}',
            contents bytea[] NOT NULL DEFAULT '{{}}');
        ALTER TABLE {table} ALTER deleted SET STORAGE EXTERNAL, ALTER keys SET STORAGE EXTERNAL,
            ALTER contents SET STORAGE EXTERNAL"
    )
}

async fn make_tables(connection: &mut Connection) -> Result<(), Fault> {
    // Looking first spares a server the right to create.
    if !connection.query("SELECT WHERE to_regclass('fanfs_journal') IS NOT NULL", &[]).await?.is_empty() {
        return Ok(());
    }
    // CREATE looks only in the first schema of the search path, where new tables would hide a store in a later one.
    if let Some(store) = connection.query(FIND_STORE, &[]).await?.first() {
        let (schema, may_create, role): (&str, bool, &str) =
            (store.try_get(0)?, store.try_get(1)?, store.try_get(2)?);
        if !may_create {
            return Err(Fault::lasting(format!(
                "this version adds the table fanfs_journal; allow that with `GRANT CREATE ON SCHEMA {schema} TO {role}`"
            )));
        }
        let journal = journal_script(&format!("{schema}.fanfs_journal"));
        return connection.script(&format!("{CREATION_LOCK}; {journal}")).await;
    }
    let journal = journal_script("fanfs_journal");
    let identity: i64 = rand::random_range(0..i64::MAX);
    let single = "single boolean PRIMARY KEY DEFAULT true CHECK (single)";
    let script = format!(
        "{CREATION_LOCK};
        CREATE TABLE IF NOT EXISTS fanfs_rows (key bytea PRIMARY KEY, value bytea NOT NULL) WITH (fillfactor = 80);
        CREATE TABLE IF NOT EXISTS fanfs_head (format integer NOT NULL, identity bigint NOT NULL,
            owner bigint NOT NULL, epoch bigint NOT NULL, commits bigint NOT NULL, {single});
        CREATE TABLE IF NOT EXISTS fanfs_lease (beat bigint NOT NULL, owner bigint, name text NOT NULL,
            admin text NOT NULL, renewed_at timestamptz NOT NULL, {single});
        CREATE TABLE IF NOT EXISTS fanfs_servers (name text, admin text, policies text NOT NULL,
            exports text NOT NULL, seen_at timestamptz NOT NULL, PRIMARY KEY (name, admin));
        {journal};
        INSERT INTO fanfs_head VALUES ({FORMAT_VERSION}, {identity}, 0, 0, 0) ON CONFLICT DO NOTHING;
        INSERT INTO fanfs_lease VALUES (0, NULL, '', '', now()) ON CONFLICT DO NOTHING"
    );
    connection.script(&script).await
}
