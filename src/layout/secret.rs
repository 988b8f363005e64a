//! The cluster secret, from which every key is derived.

use std::fmt;

/// Only a digest is kept, so the text cannot reach a log.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    pub const BYTES_MIN: usize = 32;

    /// `None` if the text is too short. White space around it does not count, as editors add some.
    pub fn from_text(text: &[u8]) -> Option<Self> {
        let text = text.trim_ascii();
        (text.len() >= Self::BYTES_MIN).then(|| Self(blake3::derive_key("fanfs 1 cluster secret", text)))
    }

    /// A key for one `purpose`, which tells nothing about the keys for others.
    pub fn key(&self, purpose: &'static str, salt: &[u8]) -> [u8; 32] {
        *blake3::Hasher::new_derive_key(purpose).update(&self.0).update(salt).finalize().as_bytes()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret")
    }
}
