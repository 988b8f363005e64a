//! `fanfs serve DIR`: a whole cluster in one directory.
//!
//! It comes in two steps, so that a port in use leaves nothing behind: [`quickstart`] only reads, and
//! [`Quickstart::create`] writes once the caller holds the ports. `fanfs.yaml` is written last, and from
//! then on it alone counts: a drive directory that has vanished is reported, never made anew.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use fanfs_layout::Secret;
use ipnet::IpNet;

use super::error::{ConfigError, Fault};
use super::{ADMIN_PORT, Config, DS_PORT, MDS_PORT, files, schema, values};

const CONFIG_FILE: &str = "fanfs.yaml";
const SECRET_FILE: &str = "secret";
const STORE_DIRECTORY: &str = "store";
const DRIVE_DIRECTORY: &str = "drive";

pub struct Quickstart {
    pub config: Config,
    /// `DIR/fanfs.yaml`, by its full path.
    pub file: PathBuf,
    unwritten: Option<Unwritten>,
}

struct Unwritten {
    directory: PathBuf,
    text: String,
    /// The secret to write, or `None` if an earlier start left one.
    secret: Option<String>,
}

/// Parses the value of `--allow`.
pub fn parse_allow(text: &str) -> Result<IpNet, Fault> {
    values::network(text.trim())
}

/// Parses the value of `--listen`, with or without a port.
pub fn parse_listen(text: &str) -> Result<SocketAddr, Fault> {
    let address = values::socket_address(text.trim(), MDS_PORT)?;
    if [DS_PORT, ADMIN_PORT].contains(&address.port()) {
        let cause = format!("ports {DS_PORT} and {ADMIN_PORT} are for the data server and the admin API");
        return Err(Fault::new(cause, format!("choose another, such as {MDS_PORT}")));
    }
    Ok(address)
}

/// The configuration that `directory` has, or will have after [`Quickstart::create`]. Writes nothing.
pub fn quickstart(
    directory: &Path,
    allow: &[IpNet],
    listen: Option<SocketAddr>,
) -> Result<Quickstart, ConfigError> {
    if directory.is_file() {
        let fault =
            Fault::new("not a directory", "to serve from a configuration file, put --config before it");
        return Err(fault.in_file(directory));
    }
    let file = directory.join(CONFIG_FILE);
    let directory = files::directory_of(&file).map_err(|fault| fault.in_file(&file))?;
    let file = directory.join(CONFIG_FILE);
    if is_absent(&file) {
        let (config, unwritten) = plan(directory, allow, listen).map_err(|fault| fault.in_file(&file))?;
        return Ok(Quickstart { config, file, unwritten: Some(unwritten) });
    }
    let config = Config::load_to_serve(&file)?;
    check_flags(&config, allow, listen).map_err(|fault| fault.in_file(&file))?;
    Ok(Quickstart { config, file, unwritten: None })
}

impl Quickstart {
    /// Durably writes whatever a new directory needs. Does nothing to one that has its `fanfs.yaml`.
    pub fn create(&self) -> Result<(), ConfigError> {
        let Some(unwritten) = &self.unwritten else { return Ok(()) };
        unwritten.write().map_err(|error| {
            let suggestion = match error.kind() {
                io::ErrorKind::ResourceBusy => "give each server a directory of its own",
                _ => "name a directory that this user may create or write to, on a disk with free space",
            };
            Fault::new(format!("cannot set up the directory: {error}"), suggestion)
                .in_file(&unwritten.directory)
        })
    }
}

fn is_absent(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

fn plan(
    directory: PathBuf,
    allow: &[IpNet],
    listen: Option<SocketAddr>,
) -> Result<(Config, Unwritten), Fault> {
    let clients = if allow.is_empty() { &schema::LOOPBACK } else { allow };
    let listen = listen.unwrap_or_else(|| SocketAddr::new(schema::host_for(clients), MDS_PORT));
    let text = format!(
        include_str!("quickstart.yaml.in"),
        // A JSON string is a YAML one too, whatever it holds.
        name = serde_json::Value::from(schema::host_name().unwrap_or_else(|_| "local".to_owned())),
        secret = SECRET_FILE,
        admin = SocketAddr::new(listen.ip(), ADMIN_PORT),
        mds = listen,
        store = STORE_DIRECTORY,
        clients = clients.iter().map(|client| format!("\"{client}\"")).collect::<Vec<_>>().join(", "),
        ds = SocketAddr::new(listen.ip(), DS_PORT),
        drive = DRIVE_DIRECTORY,
    );
    let secret = is_absent(&directory.join(SECRET_FILE)).then(random_secret);
    let new_secret = secret.as_ref().and_then(|text| Secret::from_text(text.as_bytes()));
    let (config, _) = schema::read(&text, &directory, |path| {
        new_secret.clone().map_or_else(|| files::read_secret(path), Ok)
    })
    // The file does not exist, so none of its lines is to blame.
    .map_err(|fault| fault.at(0))?;
    Ok((config, Unwritten { directory, text, secret }))
}

pub fn random_secret() -> String {
    format!("{:032x}{:032x}\n", rand::random::<u128>(), rand::random::<u128>())
}

/// Refuses flags that differ from an existing file. They only shape a new one, and to ignore them later would leave the
/// admin wrong about who has access.
fn check_flags(config: &Config, allow: &[IpNet], listen: Option<SocketAddr>) -> Result<(), Fault> {
    let Some(mds) = &config.mds else {
        return Err(Fault::new("it has no `mds` section", "run it with `fanfs serve --config FILE`"));
    };
    let disagreement = |flag: &str, asked: String, key: &str, written: String| {
        Fault::new(
            format!("{flag} asks for {asked}, but this file already says {written}"),
            format!("flags apply to the first start only: edit {key} in the file, or leave out {flag}"),
        )
    };
    if let Some(listen) = listen.filter(|&listen| listen != mds.listen) {
        let keys = "mds.listen, ds.listen and admin";
        return Err(disagreement("--listen", listen.to_string(), keys, mds.listen.to_string()));
    }
    let asked: BTreeSet<_> = allow.iter().collect();
    let written: BTreeSet<_> = mds.exports.iter().flat_map(|export| &export.clients).collect();
    if !asked.is_empty() && asked != written {
        let list = |clients: BTreeSet<&IpNet>| {
            clients.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        };
        let keys = if mds.listen.ip().is_loopback() {
            "`clients` under mds.exports, and the loopback addresses of mds.listen, ds.listen and admin,"
        } else {
            "`clients` under mds.exports"
        };
        return Err(disagreement("--allow", list(asked), keys, list(written)));
    }
    Ok(())
}

impl Unwritten {
    fn write(&self) -> io::Result<()> {
        let new_directories = self.directory.ancestors().take_while(|directory| is_absent(directory)).count();
        fs::create_dir_all(&self.directory)?;
        for parent in self.directory.ancestors().skip(1).take(new_directories) {
            File::open(parent)?.sync_all()?;
        }

        let directory = File::open(&self.directory)?;
        directory.lock()?;
        let secret_file = self.directory.join(SECRET_FILE);
        if !is_absent(&self.directory.join(CONFIG_FILE)) || is_absent(&secret_file) != self.secret.is_some() {
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, "another server has just set it up"));
        }
        if let Some(secret) = &self.secret {
            write_whole(&secret_file, secret, 0o600)?;
        }
        for name in [STORE_DIRECTORY, DRIVE_DIRECTORY] {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(self.directory.join(name))?;
        }
        directory.sync_all()?;
        write_whole(&self.directory.join(CONFIG_FILE), &self.text, 0o644)?;
        directory.sync_all()
    }
}

/// Writes a file so that after a crash it is complete or absent.
fn write_whole(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension("fanfs-draft");
    if !is_absent(&draft) {
        fs::remove_file(&draft)?;
    }
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(&draft, path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::{Access, Squash};

    fn start(directory: &Path, allow: &[&str], listen: Option<&str>) -> Result<Config, String> {
        let allow: Vec<_> = allow.iter().map(|text| parse_allow(text).unwrap()).collect();
        quickstart(directory, &allow, listen.map(|text| parse_listen(text).unwrap()))
            .and_then(|planned| planned.create().map(|()| planned.config))
            .map_err(|error| error.to_string())
    }

    fn key(config: &Config) -> [u8; 32] {
        config.secret.key("test", b"")
    }

    #[test]
    fn nothing_is_written_before_create_and_then_exactly_what_was_planned() {
        let home = tempfile::tempdir().unwrap();
        let directory = home.path().join("a/b");
        let planned = quickstart(&directory, &[], None).unwrap();
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);

        planned.create().unwrap();
        let written = Config::load_to_serve(&planned.file).unwrap();
        assert_eq!(format!("{written:?}"), format!("{:?}", planned.config));
        assert_eq!(key(&written), key(&planned.config));
        assert_eq!(fs::metadata(directory.join(SECRET_FILE)).unwrap().permissions().mode() & 0o777, 0o600);
        let export = &written.mds.unwrap().exports[0];
        assert_eq!((export.access, export.squash, export.secure), (Access::ReadWrite, Squash::None, true));
        assert_eq!(export.clients, schema::LOOPBACK);
    }

    #[test]
    fn it_listens_on_loopback_unless_told_otherwise() {
        for (allow, listen, addresses) in [
            (&[][..], None, "127.0.0.1:2049 127.0.0.1:2050 127.0.0.1:9049"),
            (&["10.0.0.0/8"], None, "0.0.0.0:2049 0.0.0.0:2050 0.0.0.0:9049"),
            (&["10.0.0.0/8", "fd00::/8"], None, "[::]:2049 [::]:2050 [::]:9049"),
            (&["10.0.0.0/8"], Some("10.0.0.1"), "10.0.0.1:2049 10.0.0.1:2050 10.0.0.1:9049"),
            (&[], Some("[::1]:7"), "[::1]:7 [::1]:2050 [::1]:9049"),
        ] {
            let config = start(tempfile::tempdir().unwrap().path(), allow, listen).unwrap();
            let found =
                format!("{} {} {}", config.mds.unwrap().listen, config.ds.unwrap().listen, config.admin);
            assert_eq!(found, addresses);
        }
    }

    #[test]
    fn later_flags_must_agree_with_the_file() {
        let home = tempfile::tempdir().unwrap();
        let first = start(home.path(), &["10.0.0.0/8", "fd00::1"], Some("10.0.0.1")).unwrap();
        let again = start(home.path(), &["fd00::1", "10.0.0.0/8"], Some("10.0.0.1:2049")).unwrap();
        assert_eq!(key(&first), key(&again));
        start(home.path(), &[], None).unwrap();
        assert!(start(home.path(), &["10.0.0.0/8"], None).unwrap_err().contains("edit `clients`"));
        assert!(start(home.path(), &[], Some("10.0.0.2")).unwrap_err().contains("edit mds.listen"));
    }

    #[test]
    fn the_directory_can_move_but_a_lost_drive_is_not_replaced() {
        let home = tempfile::tempdir().unwrap();
        let (old, new) = (home.path().join("old"), home.path().join("new"));
        start(&old, &[], None).unwrap();
        fs::rename(&old, &new).unwrap();
        assert_eq!(start(&new, &[], None).unwrap().ds.unwrap().drives, [new.join(DRIVE_DIRECTORY)]);

        fs::remove_dir(new.join(DRIVE_DIRECTORY)).unwrap();
        assert!(start(&new, &[], None).unwrap_err().contains("mount the drive"));
        assert!(!new.join(DRIVE_DIRECTORY).exists());
    }

    #[test]
    fn a_start_that_was_cut_short_is_completed_with_its_secret() {
        let home = tempfile::tempdir().unwrap();
        let first = start(home.path(), &[], None).unwrap();
        fs::rename(home.path().join(CONFIG_FILE), home.path().join("fanfs.yaml.fanfs-draft")).unwrap();
        assert_eq!(key(&start(home.path(), &[], None).unwrap()), key(&first));
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 4);
    }

    #[test]
    fn of_two_first_starts_only_one_writes() {
        let home = tempfile::tempdir().unwrap();
        let loser = quickstart(home.path(), &[], None).unwrap();
        let winner = start(home.path(), &[], None).unwrap();
        assert!(loser.create().unwrap_err().to_string().contains("another server"));
        assert_eq!(key(&Config::load(&loser.file).unwrap()), key(&winner));
    }
}
