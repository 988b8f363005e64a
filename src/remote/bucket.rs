//! S3 clients, and what their errors mean.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::{Bucket, RemoteFault, Stamp};
use hashlink::LruCache;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{ClientOptions, Error, GetOptions, ObjectMeta, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::credentials::{Variables, names_credentials, variables_for};
use super::{in_time, storage_class};

/// The most clients that are kept. Beyond it, the one that was used least recently is dropped.
const CLIENTS_MAX: usize = 256;
/// The timeout of a request that nothing else limits.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
/// The most retries by the library. Callers try again themselves, and should hear of trouble soon.
const RETRIES_MAX: usize = 3;
/// How long new keys in a file may go unnoticed.
const REREAD_AFTER: Duration = Duration::from_secs(5);
/// The code for a key in a storage class that needs a restore.
const ARCHIVED: &str = "InvalidObjectState";

pub trait Store: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Store for T {}

/// Makes a client from a bucket's name, its endpoint and the variables for it.
type Connect = dyn Fn(&str, Option<&str>, &Variables) -> Result<Arc<dyn Store>, RemoteFault> + Send + Sync;

#[derive(Clone)]
struct Client {
    prefix: Prefix,
    variables: Arc<Variables>,
    read_at: Instant,
}

pub struct Buckets {
    connect: Box<Connect>,
    environment: Variables,
    clients: Mutex<LruCache<Bucket, Client>>,
}

impl Buckets {
    pub fn from_environment() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        Self::from_variables(std::env::vars_os().filter_map(text))
    }

    pub fn from_variables(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let is_set = |(name, value): &(String, String)| {
            (name.starts_with("AWS_") || name == "HOME") && !value.is_empty()
        };
        let environment = variables.into_iter().filter(is_set).collect();
        Self { connect: Box::new(connect), environment, clients: Mutex::new(LruCache::new(CLIENTS_MAX)) }
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn new(
        connect: impl Fn(&str, Option<&str>) -> Result<Arc<dyn Store>, RemoteFault> + Send + Sync + 'static,
    ) -> Self {
        Self {
            connect: Box::new(move |name, endpoint, _| connect(name, endpoint)),
            ..Self::from_variables([])
        }
    }

    /// Opens a bucket. This sends no request, but may read the file that has the bucket's keys.
    pub fn open(&self, bucket: &Bucket) -> Result<Prefix, RemoteFault> {
        let known = self.clients.lock().get(bucket).cloned();
        if let Some(client) = known.as_ref().filter(|client| client.read_at.elapsed() < REREAD_AFTER) {
            return Ok(client.prefix.clone());
        }
        let malformed = || RemoteFault::away(format!("{:?} is not like s3://bucket/prefix", bucket.url));
        let (name, root) = split(&bucket.url).ok_or_else(malformed)?;
        let variables = Arc::new(variables_for(&bucket.account, &self.environment)?);
        let prefix = match known.filter(|client| client.variables == variables) {
            Some(client) => client.prefix,
            None => Prefix { store: (self.connect)(name, bucket.endpoint.as_deref(), &variables)?, root },
        };
        let client = Client { prefix: prefix.clone(), variables, read_at: Instant::now() };
        self.clients.lock().insert(bucket.clone(), client);
        Ok(prefix)
    }
}

fn split(url: &str) -> Option<(&str, Path)> {
    let rest = url.strip_prefix("s3://")?;
    let (name, root) = rest.split_once('/').unwrap_or((rest, ""));
    Some((name, Path::parse(root).ok()?)).filter(|_| is_plain_name(name))
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

/// Refuses what object_store would panic on in a header or an address, such as a secret's last newline.
fn check_characters(variables: &Variables) -> Result<(), RemoteFault> {
    for (name, value) in variables {
        let is_fit = match name.as_str() {
            "AWS_REGION" | "AWS_DEFAULT_REGION" => is_plain_name(value),
            "AWS_ACCESS_KEY_ID" | "AWS_SESSION_TOKEN" | "AWS_TOKEN" => {
                value.bytes().all(|byte| byte.is_ascii_graphic())
            }
            _ => true,
        };
        if !is_fit {
            return Err(RemoteFault::away(format!("{name} has a space, a newline or another odd character")));
        }
    }
    Ok(())
}

fn connect(name: &str, endpoint: Option<&str>, variables: &Variables) -> Result<Arc<dyn Store>, RemoteFault> {
    if !names_credentials(variables) {
        return Err(RemoteFault::away(format!(
            "no keys for s3://{name}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment of fanfs, \
             or give the bucket a profile or a credentials file"
        )));
    }
    check_characters(variables)?;
    // An error means that it is installed already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = AmazonS3Builder::new()
        .with_http_connector(storage_class::Connector)
        .with_client_options(ClientOptions::new().with_timeout(REQUEST_TIMEOUT))
        .with_retry(RetryConfig { max_retries: RETRIES_MAX, ..RetryConfig::default() });
    for (variable, value) in variables {
        if let Ok(key) = variable.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value);
        }
    }
    let configured = |key| builder.get_config_value(&key);
    let endpoint = endpoint.map(str::to_owned).or_else(|| configured(AmazonS3ConfigKey::S3Endpoint));
    let mut is_plain = false;
    if let Some(endpoint) = endpoint.or_else(|| configured(AmazonS3ConfigKey::Endpoint)) {
        // object_store panics on a request whose address it cannot parse.
        let url = reqwest::Url::parse(&endpoint).ok().filter(|url| {
            ["http", "https"].contains(&url.scheme()) && url.as_str().parse::<hyper::Uri>().is_ok()
        });
        let url = url.ok_or_else(|| RemoteFault::away(format!("{endpoint:?} is not like https://host")))?;
        is_plain = url.scheme() == "http";
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url.as_str().trim_end_matches('/'));
    }
    Ok(Arc::new(builder.with_bucket_name(name).with_allow_http(is_plain).build().map_err(bucket_fault)?))
}

/// A bucket's keys below a prefix.
#[derive(Clone)]
pub struct Prefix {
    /// The whole bucket.
    pub store: Arc<dyn Store>,
    pub root: Path,
}

impl Prefix {
    /// The key for `below`. It fails for what object_store cannot name: bad UTF-8, control characters, and empty, `.`
    /// or `..` parts.
    pub fn key(&self, below: &[u8]) -> Result<Path, RemoteFault> {
        let below = str::from_utf8(below).ok().filter(|below| !below.is_empty());
        let below = below.and_then(|below| Path::parse(below).ok().filter(|path| path.as_ref() == below));
        let below = below.ok_or_else(|| RemoteFault::bad("its name cannot be a key"))?;
        Ok(self.root.parts().chain(below.parts()).collect())
    }

    /// Reads `range` of a key. The bytes end with the object if that is shorter.
    pub async fn get(
        &self,
        key: &Path,
        range: Range<u64>,
        if_match: Option<String>,
    ) -> Result<(Bytes, ObjectMeta), RemoteFault> {
        in_time(range.end - range.start, async {
            let options = GetOptions { range: Some(range.into()), if_match, ..GetOptions::default() };
            let answer = match self.store.get_opts(key, options.clone()).await {
                // S3 has one code for a key that is refused, whose readers get an error, and for credentials that have
                // stopped working, for which they wait. Only in the first case does it still list the key.
                Err(error) if is_denial(&error) && self.lists(key).await => {
                    self.store.get_opts(key, options).await.map_err(listed_key_fault)?
                }
                answer => answer.map_err(bucket_fault)?,
            };
            let (object, length) = (answer.meta.clone(), answer.range.end - answer.range.start);
            let data = answer.bytes().await.map_err(bucket_fault)?;
            if data.len() as u64 != length {
                return Err(RemoteFault::away("its answer was cut short"));
            }
            Ok((data, object))
        })
        .await
    }

    async fn lists(&self, key: &Path) -> bool {
        let options = PaginatedListOptions { max_keys: Some(1), ..Default::default() };
        let listed = self.store.list_paginated(Some(key.as_ref()), options).await;
        matches!(listed, Ok(_) | Err(Error::InvalidPath { .. }))
    }

    /// Reads all of `range`, from the version of an imported object that has this stamp.
    pub async fn read(&self, path: &[u8], stamp: &Stamp, range: Range<u64>) -> Result<Bytes, RemoteFault> {
        let tag = stamp.entity_tag().ok_or_else(RemoteFault::changed)?;
        let (data, object) = self.get(&self.key(path)?, range.clone(), Some(tag)).await?;
        // Not every server heeds the condition.
        let is_same = stamp_of_object(&object).as_ref() == Some(stamp) && range.end <= object.size;
        if is_same { Ok(data) } else { Err(RemoteFault::changed()) }
    }
}

/// S3's code for an error, which object_store leaves in the text.
fn code_in(text: &str) -> Option<&str> {
    Some(text.split_once("<Code>")?.1.split_once("</Code>")?.0)
}

fn is_denial(error: &Error) -> bool {
    matches!(error, Error::PermissionDenied { .. }) && code_in(&error.to_string()) != Some(ARCHIVED)
}

fn listed_key_fault(error: Error) -> RemoteFault {
    if !is_denial(&error) {
        return bucket_fault(error);
    }
    RemoteFault::refused(format!(
        "the server refuses it with {}",
        code_in(&error.to_string()).unwrap_or("status 403")
    ))
}

/// Classifies a bucket's error.
///
/// A 404 alone may be about the bucket, or come from a proxy. Only S3's code, in the body, says that a key is gone.
pub fn bucket_fault(error: Error) -> RemoteFault {
    let text = error.to_string();
    match (&error, code_in(&text)) {
        (Error::Precondition { .. }, _) => RemoteFault::changed(),
        (Error::NotFound { .. }, Some("NoSuchKey")) => RemoteFault::bad("it is missing"),
        (_, Some(ARCHIVED)) => RemoteFault::refused("it is archived, and has to be restored"),
        (_, Some("InvalidRange")) => RemoteFault::bad("it is too short"),
        (_, Some(code)) => RemoteFault::away(format!("the server answers {code}")),
        (_, None) => {
            // The library's text lacks the first cause, such as a refused connection or a bad certificate.
            let error = anyhow::Error::new(error);
            let cause = error.root_cause().to_string();
            RemoteFault::away(if text.contains(&cause) { text } else { format!("{cause} ({text})") })
        }
    }
}

/// An object's stamp, or `None` without an ETag.
pub fn stamp_of_object(object: &object_store::ObjectMeta) -> Option<Stamp> {
    Stamp::of_entity_tag(object.size, object.e_tag.as_deref()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(variables: &[(&str, &str)], url: &str, endpoint: &str) -> Result<Prefix, RemoteFault> {
        let buckets =
            Buckets::from_variables(variables.iter().map(|&(name, value)| (name.into(), value.into())));
        buckets.open(&Bucket { endpoint: Some(endpoint.into()), ..Bucket::at(url) })
    }

    const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")];
    const LOOPBACK: &str = "http://127.0.0.1:1";

    #[test]
    fn there_is_no_client_without_keys() {
        for variables in [
            &[][..],
            &[("AWS_ACCESS_KEY_ID", "")],
            &[
                ("AWS_ROLE_ARN", "role"),
                ("AWS_SKIP_SIGNATURE", "false"),
                ("AWS_EC2_METADATA_DISABLED", "true"),
            ],
        ] {
            let fault = open(variables, "s3://cold", LOOPBACK).err().unwrap();
            assert!(fault.to_string().contains("set AWS_ACCESS_KEY_ID"), "{fault}");
        }
    }

    #[test]
    fn a_variable_with_a_newline_is_named_but_not_shown() {
        for name in ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION"] {
            let fault = open(&[KEYS[0], KEYS[1], (name, "hidden\n")], "s3://cold", LOOPBACK).err().unwrap();
            assert!(fault.to_string().starts_with(name) && !fault.to_string().contains("hidden"), "{fault}");
        }
    }

    #[test]
    fn keys_stay_below_the_prefix() {
        let prefix = open(&KEYS, "s3://cold/a b/", LOOPBACK).unwrap();
        assert_eq!(prefix.key("c/%20 ü#?".as_bytes()).unwrap().as_ref(), "a b/c/%20 ü#?");
        for below in [&b""[..], b"../x", b"/x", b"x/", b"x//y", b"\xff", b"x\n"] {
            assert!(prefix.key(below).is_err(), "{below:?}");
        }
        for url in ["cold", "s3://", "s3:///x", "s3://../x", "s3://a?b", "s3://cold/../x"] {
            assert!(open(&KEYS, url, LOOPBACK).is_err(), "{url}");
        }
        for endpoint in ["127.0.0.1:1", "ftp://127.0.0.1", "http://a b"] {
            assert!(open(&KEYS, "s3://cold", endpoint).is_err(), "{endpoint}");
        }
    }
}
