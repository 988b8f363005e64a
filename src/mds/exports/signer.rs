//! The signatures of file handles.

use bytes::Buf;
use fanfs_layout::FileId;

use super::BODY_BYTES;
use crate::sharded::Sharded;

/// How many signatures each thread keeps. Calls name the same few directories and the files that they have just opened.
const KEPT_PER_THREAD: usize = 128;

type Body = [u8; BODY_BYTES];

pub(super) struct Signer {
    key: [u8; 32],
    /// The bodies that were signed last, each with its signature.
    kept: Sharded<[Option<(Body, u64)>; KEPT_PER_THREAD]>,
}

impl Signer {
    pub fn new(key: [u8; 32]) -> Self {
        Self { key, kept: Sharded::new(|| [None; KEPT_PER_THREAD]) }
    }

    pub fn key(&self) -> [u8; 32] {
        self.key
    }

    /// Gives the signature of the body of a handle for `file`.
    pub fn signature(&self, file: FileId, body: &Body) -> u64 {
        let slot = &mut self.kept.of_this_thread()[file.0 as usize % KEPT_PER_THREAD];
        match slot {
            Some((signed, signature)) if signed == body => *signature,
            _ => slot.insert((*body, (&blake3::keyed_hash(&self.key, body).as_bytes()[..]).get_u64())).1,
        }
    }
}
