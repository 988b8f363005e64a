//! Proves to both ends of a new link that the other has the cluster secret, which is never sent.
//!
//! 1. Each end sends a hello: the magic, its protocol version and a fresh nonce. The caller goes first.
//! 2. The caller sends its proof.
//! 3. The listener sends its own if that was right, and zeros otherwise. So a stranger who connects gets
//!    nothing to test guesses of the secret against.
//!
//! Both proofs and both record keys derive from the secret and the two nonces, each for its own purpose.
//! While the secret is being changed, the listener goes along with whichever of the two the caller has used.
//! The hello must keep its form in every version, or a mismatch could not be named.

use std::io;

use fanfs_layout::Secret;
use fanfs_rpc::RecordKeys;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::LinkError;

/// The first byte of a handshake. No HTTP request starts with it, so both can share the admin port.
pub const FIRST_BYTE: u8 = 0xfa;
/// The start of a handshake. Its line ends make an HTTP server answer at once, instead of waiting for more.
const MAGIC: [u8; 8] = [FIRST_BYTE, b'f', b'a', b'n', b'f', b's', b'\n', b'\n'];
/// The protocol's version. It is raised with every incompatible change to the handshake or the messages.
pub const VERSION: u32 = 6;

const CALLER_PROOF: &str = "fanfs 1 control link: caller's proof";
const LISTENER_PROOF: &str = "fanfs 1 control link: listener's proof";
const CALLER_RECORDS: &str = "fanfs 1 control link: caller's records";
const LISTENER_RECORDS: &str = "fanfs 1 control link: listener's records";

type Nonce = [u8; 32];

pub async fn as_caller(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: &Secret,
) -> Result<RecordKeys, LinkError> {
    let ours = send_hello(stream).await?;
    let (version, theirs) = read_hello(stream).await?;
    check_version(version)?;
    let (secret, salt) = (secret.own(), [ours, theirs].concat());
    stream.write_all(&secret.key(CALLER_PROOF, &salt)).await?;
    if read_proof(stream).await? != secret.key(LISTENER_PROOF, &salt) {
        return Err(LinkError::WrongSecret);
    }
    Ok(RecordKeys { send: secret.key(CALLER_RECORDS, &salt), receive: secret.key(LISTENER_RECORDS, &salt) })
}

pub async fn as_listener(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: &Secret,
) -> Result<RecordKeys, LinkError> {
    let (version, theirs) = read_hello(stream).await?;
    let ours = send_hello(stream).await?;
    check_version(version)?;
    let salt = [theirs, ours].concat();
    let proof = read_proof(stream).await?;
    let Some(secret) = secret.accepted().find(|secret| proof == secret.key(CALLER_PROOF, &salt)) else {
        stream.write_all(&[0; 32]).await?;
        return Err(LinkError::WrongSecret);
    };
    stream.write_all(&secret.key(LISTENER_PROOF, &salt)).await?;
    Ok(RecordKeys { send: secret.key(LISTENER_RECORDS, &salt), receive: secret.key(CALLER_RECORDS, &salt) })
}

async fn send_hello(stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<Nonce> {
    let nonce: Nonce = rand::random();
    stream.write_all(&[&MAGIC[..], &VERSION.to_be_bytes(), &nonce].concat()).await?;
    Ok(nonce)
}

async fn read_hello(stream: &mut (impl AsyncRead + Unpin)) -> Result<(u32, Nonce), LinkError> {
    match read_array(stream).await {
        Ok(MAGIC) => Ok((stream.read_u32().await?, read_array(stream).await?)),
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
        _ => Err(LinkError::NotFanfs),
    }
}

fn check_version(theirs: u32) -> Result<(), LinkError> {
    if theirs == VERSION { Ok(()) } else { Err(LinkError::Version { ours: VERSION, theirs }) }
}

/// Reads the peer's proof as a `blake3::Hash`, whose comparison takes constant time.
async fn read_proof(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<blake3::Hash> {
    read_array(stream).await.map(blake3::Hash::from_bytes)
}

async fn read_array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut array = [0; N];
    stream.read_exact(&mut array).await?;
    Ok(array)
}
