//! TLS to the database, with libpq's meaning of `sslmode`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use fanfs_config::{PostgresUrl, TlsMode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};
use x509_cert::spki::SubjectPublicKeyInfoOwned;

pub fn connector(url: &PostgresUrl) -> anyhow::Result<MakeRustlsConnect> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let provider = Arc::new(crypto::ring::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let builder =
        ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let roots = match (&url.root_certificate, url.tls) {
        (Some(file), _) => Some(certificates(file)?),
        (None, TlsMode::VerifyFull) => Some(rustls_native_certs::load_native_certs().certs),
        (None, _) => None,
    };
    let builder = match roots {
        Some(roots) => {
            let mut store = RootCertStore::empty();
            ensure!(store.add_parsable_certificates(roots).0 > 0, "no root certificate; set sslrootcert");
            builder.with_root_certificates(store)
        }
        None => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer(algorithms))),
    };
    Ok(MakeRustlsConnect::new(match &url.client_identity {
        Some((certificate, key)) => {
            let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read {key:?}"))?;
            // `with_client_auth_cert` would parse the certificate, and refuse one of version 1.
            let identity =
                CertifiedKey::new(certificates(certificate)?, provider.key_provider.load_private_key(key)?);
            ensure!(!identity.cert.is_empty(), "{certificate:?} has no certificate");
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
        None => builder.with_no_client_auth(),
    }))
}

fn certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {file:?}"))
}

/// The checks of rustls take only certificates of version 3. The recipe in PostgreSQL's manual makes version 1.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoOwned, Error> {
    let certificate = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(certificate.tbs_certificate.subject_public_key_info)
}

/// Encrypts without knowing to whom. Debian's server offers a self-signed certificate as installed.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?.subject_public_key;
        // In TLS 1.2 a scheme does not name its curve, so it stands for several algorithms.
        let schemes = self.0.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        if algorithms.any(|it| it.verify_signature(key.raw_bytes(), message, signature.signature()).is_ok()) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?.to_der().map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
