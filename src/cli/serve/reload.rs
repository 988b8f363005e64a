//! SIGHUP: reads the node's file again and applies what can change while it serves.
//!
//! Whatever can be refused comes first, so a file takes effect whole or not at all.

use std::path::PathBuf;

use anyhow::ensure;
use fanfs_config::{Config, DsConfig};
use fanfs_layout::SecretChange;
use prometheus::IntGauge;
use tokio::signal::unix::Signal;
use tracing::{error, info, warn};

use super::Roles;

pub struct Reloader {
    file: PathBuf,
    roles: Roles,
    /// The configuration at the start. Its secret is the one that the roles use, and changes with them.
    started_with: Config,
    ds_in_force: Option<DsConfig>,
    is_current: IntGauge,
}

impl Reloader {
    pub fn new(file: PathBuf, config: Config, roles: Roles) -> anyhow::Result<Self> {
        let is_current = IntGauge::new(
            "fanfs_config_current",
            "0 if the last reload was refused, or left keys that need a restart.",
        )?;
        is_current.set(1);
        roles.registry.register(Box::new(is_current.clone()))?;
        Ok(Self { file, roles, ds_in_force: config.ds.clone(), started_with: config, is_current })
    }

    pub async fn run(mut self, mut hangups: Signal) {
        while hangups.recv().await.is_some() {
            let outcome = self.reload().await;
            self.is_current.set(outcome.as_ref().is_ok_and(Vec::is_empty).into());
            match outcome {
                Ok(keys) if keys.is_empty() => info!("reloaded {:?}", self.file),
                Ok(keys) => warn!("reloaded {:?}, but these need a restart: {}", self.file, keys.join(", ")),
                Err(error) => error!("not reloaded, so the settings stay as they were: {error:#}"),
            }
        }
    }

    /// Reloads the configuration, and returns the keys that it had to leave as they are.
    async fn reload(&mut self) -> anyhow::Result<Vec<&'static str>> {
        // It looks at every drive, and one may hang.
        let file = self.file.clone();
        let new = tokio::task::spawn_blocking(move || Config::load_to_serve(&file)).await??;
        let secret_change = self.started_with.secret.change_to(&new.secret);
        ensure!(
            secret_change != SecretChange::Abrupt,
            "a new secret at one stroke would cut this node off from the others. First name it as \
             second_secret_file on every node, then swap the two: see docs/admin/upgrading.md"
        );
        if let (Some(server), Some(old), Some(new)) = (&self.roles.ds, &mut self.ds_in_force, &new.ds) {
            server.reconfigure(old, new).await?;
            *old = new.clone();
        }

        self.started_with.secret.replace(&new.secret);
        if secret_change != SecretChange::None {
            info!("the secrets have changed");
        }
        if let Some(server) = &self.roles.mds {
            server.reconfigure(new.mds.as_ref(), secret_change == SecretChange::Own).await;
        }
        Ok(keys_needing_restart(&self.started_with, &new))
    }
}

fn keys_needing_restart(old: &Config, new: &Config) -> Vec<&'static str> {
    let mut keys = vec![
        ("name", old.name != new.name),
        ("admin", old.admin != new.admin),
        ("mds", old.mds.is_some() != new.mds.is_some()),
        ("ds", old.ds.is_some() != new.ds.is_some()),
    ];
    if let (Some(old), Some(new)) = (&old.mds, &new.mds) {
        keys.extend([
            ("mds.listen", old.listen != new.listen),
            ("mds.store", old.store != new.store),
            ("mds.lease", old.lease != new.lease),
            ("mds.cache", old.cache_bytes != new.cache_bytes),
            ("mds.rebuild_after", old.healing.rebuild_after != new.healing.rebuild_after),
            ("mds.move_rate", old.healing.move_rate != new.healing.move_rate),
            ("mds.scrub_every", old.healing.scrub_every != new.healing.scrub_every),
        ]);
    }
    if let (Some(old), Some(new)) = (&old.ds, &new.ds) {
        keys.extend([
            ("ds.listen", old.listen != new.listen),
            ("ds.advertise", old.advertise != new.advertise),
            ("ds.join", old.join != new.join),
            ("ds.engine", old.engine != new.engine),
        ]);
    }
    keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_password_or_tls_mode_for_the_database_needs_a_restart() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("secret"), [b's'; 32]).unwrap();
        let load = |url: &str| {
            let file = home.path().join("file");
            std::fs::write(&file, format!("secret_file: secret\nmds:\n  store: postgresql://{url}")).unwrap();
            Config::load(&file).unwrap()
        };
        let old = load("me:old@db/fanfs");
        assert_eq!(keys_needing_restart(&old, &load("me:old@db:5432/fanfs")), [""; 0]);
        for url in ["me:new@db/fanfs", "me:old@db/fanfs?sslmode=verify-full"] {
            assert_eq!(keys_needing_restart(&old, &load(url)), ["mds.store"], "{url}");
        }
    }
}
