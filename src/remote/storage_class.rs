//! Which keys of a listing are in a storage class that needs a restore.
//!
//! object_store drops a listing's `StorageClass`, but hands on what its HTTP client attaches to the response.

use std::collections::BTreeMap;

use async_trait::async_trait;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};
use serde::Deserialize;

/// The storage classes that need a restore. `GLACIER_IR` is read like any other class.
const ARCHIVE_CLASSES: [&str; 2] = ["GLACIER", "DEEP_ARCHIVE"];

/// The classes of a listing's archived keys, among the `extensions` of its result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ArchivedKeys(pub BTreeMap<String, String>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    #[serde(default)]
    contents: Vec<Listed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    #[serde(default)]
    storage_class: String,
}

impl ArchivedKeys {
    /// Finds the archived keys in a listing. A malformed one gives none, and object_store reports it.
    fn of(listing: &[u8]) -> Self {
        let listed = quick_xml::de::from_reader(listing).map_or(Vec::new(), |it: Listing| it.contents);
        let archived = listed.into_iter().filter(|it| ARCHIVE_CLASSES.contains(&it.storage_class.as_str()));
        Self(archived.map(|it| (it.key, it.storage_class)).collect())
    }
}

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Service(connect(options)?)))
    }
}

/// Makes the HTTP client. reqwest refuses to make one on a machine without CA certificates, although an `http://`
/// endpoint needs none. Such an endpoint then gets a client that trusts no certificate.
fn connect(options: &ClientOptions) -> object_store::Result<HttpClient> {
    let connector = ReqwestConnector::default();
    let allows_http = options.get_config_value(&ClientConfigKey::AllowHttp).as_deref() == Some("true");
    match connector.connect(options) {
        Err(_) if allows_http => connector.connect(&options.clone().with_no_system_certificates(true)),
        outcome => outcome,
    }
}

#[derive(Debug)]
struct Service(HttpClient);

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_listing =
            request.uri().query().is_some_and(|query| query.split('&').any(|it| it == "list-type=2"));
        let response = self.0.execute(request).await?;
        if !is_listing || !response.status().is_success() {
            return Ok(response);
        }
        let (mut head, body) = response.into_parts();
        let listing = body.bytes().await?;
        head.extensions.insert(ArchivedKeys::of(&listing));
        Ok(HttpResponse::from_parts(head, listing.into()))
    }
}
