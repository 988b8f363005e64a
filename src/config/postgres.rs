//! The URL of a PostgreSQL store, in libpq's form. It may hold a password, so no message repeats any of it.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::error::Fault;

const PORT: u16 = 5432;
const HOSTS_MAX: usize = 16;
const FORM: &str = "write postgresql://USER[:PASSWORD]@HOST[:PORT][,HOST[:PORT]].../DATABASE[?KEY=VALUE&...], \
                    with %40 for @, %2F for / and %3F for ? in a password";

#[derive(Clone, PartialEq, Eq)]
pub struct PostgresUrl {
    /// Names, addresses or the directories of Unix sockets, each with its port. Never empty.
    pub hosts: Vec<(String, u16)>,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    /// Settings for the session, as in `-c search_path=fanfs`.
    pub options: Option<String>,
    pub tls: TlsMode,
    pub root_certificate: Option<PathBuf>,
    /// A certificate and its key.
    pub client_identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyFull,
}

impl PostgresUrl {
    /// Parses `rest`, which follows the URL's scheme. Relative paths start at `base`.
    pub fn parse(rest: &str, base: &Path) -> Result<Self, Fault> {
        let (rest, parameters) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        if database.contains('@') || parameters.contains('@') {
            return Err(Fault::new("the URL has an @ after its hosts", FORM));
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = match credentials.split_once(':') {
            Some((user, password)) => (user, Some(password)),
            None => (credentials, None),
        };
        if user.is_empty() || database.is_empty() {
            return Err(Fault::new("the URL needs a user and a database", FORM));
        }
        let mut url = Self {
            hosts: hosts.split(',').map(host).collect::<Result<_, _>>()?,
            user: decode(user)?,
            password: password.map(decode).transpose()?,
            database: decode(database)?,
            options: None,
            tls: TlsMode::Prefer,
            root_certificate: None,
            client_identity: None,
        };
        if url.hosts.len() > HOSTS_MAX {
            return Err(Fault::new(format!("the URL has more than {HOSTS_MAX} hosts"), "name fewer"));
        }
        url.take_parameters(parameters, base)?;
        Ok(url)
    }

    fn take_parameters(&mut self, parameters: &str, base: &Path) -> Result<(), Fault> {
        let (mut certificate, mut key) = (None, None);
        for (number, parameter) in (1..).zip(parameters.split('&').filter(|text| !text.is_empty())) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            match (name, decode(value)?.as_str()) {
                ("password", password) => self.password = Some(password.into()),
                ("options", options) => self.options = Some(options.into()),
                ("sslmode", "disable") => self.tls = TlsMode::Disable,
                ("sslmode", "prefer") => self.tls = TlsMode::Prefer,
                ("sslmode", "require") => self.tls = TlsMode::Require,
                ("sslmode", "verify-full") => self.tls = TlsMode::VerifyFull,
                ("sslrootcert", path) => self.root_certificate = Some(base.join(path)),
                ("sslcert", path) => certificate = Some(base.join(path)),
                ("sslkey", path) => key = Some(base.join(path)),
                // Only the primary is ever used.
                ("target_session_attrs", "read-write" | "primary") => {}
                _ => {
                    return Err(Fault::new(
                        format!("parameter {number} of the URL is not supported"),
                        "use sslmode (disable, prefer, require or verify-full), sslrootcert, sslcert, \
                         sslkey, password or options",
                    ));
                }
            }
        }
        if certificate.is_some() != key.is_some() {
            return Err(Fault::new("the URL has only one of sslcert and sslkey", "give both"));
        }
        self.client_identity = certificate.zip(key);
        Ok(())
    }
}

fn decode(text: &str) -> Result<String, Fault> {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|text| !text.contains(char::is_control));
    decoded.map(String::from).ok_or_else(|| Fault::new("the URL encodes something that is not text", FORM))
}

fn host(text: &str) -> Result<(String, u16), Fault> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok().filter(|&port| port != 0)),
        _ => (text, Some(PORT)),
    };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    match (bracketed.or(Some(host).filter(|host| !host.contains(':'))), port) {
        (Some(host), Some(port)) if !host.is_empty() => Ok((decode(host)?, port)),
        _ => Err(Fault::new("the URL has a faulty host or port", FORM)),
    }
}

/// Shows the URL without its password.
impl fmt::Debug for PostgresUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "database {:?} of user {:?} at {:?}", self.database, self.user, self.hosts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str) -> Result<PostgresUrl, Fault> {
        PostgresUrl::parse(rest, Path::new("/etc/fanfs"))
    }

    #[test]
    fn every_part_is_read() {
        let url =
            parse("me:p%40s:s@a,[fd00::1],[::1]:7,%2Frun:8/d%20b?sslmode=verify-full&sslrootcert=ca.pem")
                .unwrap();
        let hosts: Vec<_> = url.hosts.iter().map(|(host, port)| (host.as_str(), *port)).collect();
        assert_eq!(hosts, [("a", 5432), ("fd00::1", 5432), ("::1", 7), ("/run", 8)]);
        assert_eq!((&*url.user, url.password.as_deref(), &*url.database), ("me", Some("p@s:s"), "d b"));
        assert_eq!((url.tls, url.root_certificate), (TlsMode::VerifyFull, Some("/etc/fanfs/ca.pem".into())));
    }

    #[test]
    fn a_password_shows_nowhere_however_it_is_mistyped() {
        for (rest, is_valid) in [
            ("me:hunter2@host/db", true),
            ("me:hunter2@hunter2@host/db", true),
            ("me@host/db?password=hunter2", true),
            ("me:1/hunter2@host/db", false),
            ("me:1?hunter2@host/db", false),
            ("me:hunter2/db", false),
            ("me:hunter2@host:hunter2/db", false),
            ("me:hunter2@/db", false),
            ("me:hunter2%ff@host/db", false),
            ("me@host/db?password=a&hunter2", false),
            ("me@host/db?sslmode=hunter2", false),
            ("me:hunter2@host/db?sslcert=a", false),
        ] {
            let outcome = parse(rest);
            assert_eq!(outcome.is_ok(), is_valid, "{rest}");
            assert!(!format!("{outcome:?}").contains("hunter2"), "{rest}");
        }
    }
}
