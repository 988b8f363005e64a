//! The cluster secret, from which every key is derived.
//!
//! While it is being changed a node has two: it proves itself and signs with its own, and accepts both.

use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;

/// The cluster's shared secret. Only digests are kept, so the text cannot reach a log. Clones share them, and so follow
/// a change.
#[derive(Clone)]
pub struct Secret(Arc<RwLock<Digests>>);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Digests {
    own: Digest,
    second: Option<Digest>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Digest {
    root: [u8; 32],
    for_signatures: [u8; 32],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretChange {
    None,
    /// Only the second secret came or went.
    Accepted,
    /// The node's own secret changed. What was signed so far will stop working once the old one is dropped.
    Own,
    /// The change would shut out other nodes, which cannot all change at the same instant.
    Abrupt,
}

impl Digest {
    fn signature(&self, message: &[u8]) -> u128 {
        let word = u128::from_be_bytes(
            blake3::keyed_hash(&self.for_signatures, message).as_bytes().as_chunks().0[0],
        );
        word >> (u128::BITS as usize - 8 * Secret::SIGNATURE_BYTES)
    }
}

impl Digests {
    fn accepted(self) -> impl Iterator<Item = Digest> {
        [self.own].into_iter().chain(self.second)
    }

    fn accepts(self, digest: Digest) -> bool {
        self.accepted().any(|accepted| accepted == digest)
    }
}

impl Secret {
    pub const BYTES_MIN: usize = 32;
    /// The low bytes of a signature that count. A guess can be tested only by a call to a data server.
    pub(super) const SIGNATURE_BYTES: usize = 12;

    fn new(own: Digest, second: Option<Digest>) -> Self {
        Self(Arc::new(RwLock::new(Digests { own, second })))
    }

    fn digests(&self) -> Digests {
        *self.0.read()
    }

    /// Makes a secret, or returns `None` if the text is too short. White space around it does not count, as editors add
    /// some.
    pub fn from_text(text: &[u8]) -> Option<Self> {
        let text = Some(text.trim_ascii()).filter(|text| text.len() >= Self::BYTES_MIN)?;
        let root = blake3::derive_key("fanfs 1 cluster secret", text);
        Some(Self::new(
            Digest { root, for_signatures: blake3::derive_key("fanfs 1 signatures", &root) },
            None,
        ))
    }

    pub fn also_accepting(&self, second: &Self) -> Self {
        Self::new(self.digests().own, Some(second.digests().own))
    }

    /// The node's own secret as it is now, for an exchange that must use one secret throughout.
    pub fn own(&self) -> Self {
        Self::new(self.digests().own, None)
    }

    /// Each secret that a peer may use, fixed as by [`Self::own`].
    pub fn accepted(&self) -> impl Iterator<Item = Self> + use<> {
        self.digests().accepted().map(|digest| Self::new(digest, None))
    }

    /// Derives a key for one `purpose`. It tells nothing about the keys for other purposes.
    pub fn key(&self, purpose: &'static str, salt: &[u8]) -> [u8; 32] {
        let root = self.digests().own.root;
        *blake3::Hasher::new_derive_key(purpose).update(&root).update(salt).finalize().as_bytes()
    }

    pub(super) fn sign(&self, message: &[u8]) -> u128 {
        self.digests().own.signature(message)
    }

    pub(super) fn verify(&self, message: &[u8], signature: u128) -> bool {
        // One XOR of whole words, so that the time taken does not tell how many bytes were right.
        self.digests().accepted().any(|digest| digest.signature(message) ^ signature == 0)
    }

    pub fn change_to(&self, new: &Self) -> SecretChange {
        match (self.digests(), new.digests()) {
            (old, new) if old == new => SecretChange::None,
            (old, new) if old.own == new.own => SecretChange::Accepted,
            (old, new) if old.accepts(new.own) && new.accepts(old.own) => SecretChange::Own,
            _ => SecretChange::Abrupt,
        }
    }

    /// Changes this secret and all its clones to `new`.
    pub fn replace(&self, new: &Self) {
        let digests = new.digests();
        *self.0.write() = digests;
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_are_one_step_apart_understand_each_other_and_no_step_can_be_skipped() {
        let [old, new] = [b'o', b'n'].map(|letter| Secret::from_text(&[letter; 32]).unwrap());
        let steps = [old.own(), old.also_accepting(&new), new.also_accepting(&old), new.own()];
        let changes = [SecretChange::Accepted, SecretChange::Own, SecretChange::Accepted];
        for (from, a) in steps.iter().enumerate() {
            for (to, b) in steps.iter().enumerate() {
                let understood = a.verify(b"text", b.sign(b"text")) && b.verify(b"text", a.sign(b"text"));
                let change = match from.abs_diff(to) {
                    0 => SecretChange::None,
                    1 => changes[from.min(to)],
                    _ => SecretChange::Abrupt,
                };
                assert_eq!((understood, a.change_to(b)), (from.abs_diff(to) <= 1, change), "{from} to {to}");
            }
        }
    }
}
