//! What tells one version of an imported file from the next.

use bytes::BufMut;
use object_store::ObjectMeta;
use rustix::fs::Statx;

use crate::control::Stamp;

impl Stamp {
    /// A rewrite can restore the size and mtime, but not the ctime. So that counts, although a chmod or a new
    /// hard link changes it too. The device does not, as it differs between the nodes that mount a NAS.
    pub fn of_file(status: &Statx) -> Self {
        let mut stamp = Vec::with_capacity(40);
        stamp.put_u64(status.stx_size);
        stamp.put_u64(status.stx_ino);
        for time in [status.stx_mtime, status.stx_ctime] {
            stamp.put_i64(time.tv_sec);
            stamp.put_u32(time.tv_nsec);
        }
        Self(stamp.into())
    }

    /// `None` without an ETag. Some servers leave out its quotes in listings.
    pub fn of_object(object: &ObjectMeta) -> Option<Self> {
        let tag = object.e_tag.as_deref().map(|tag| tag.trim_matches('"')).filter(|tag| !tag.is_empty())?;
        Some(Self([&object.size.to_be_bytes(), tag.as_bytes()].concat().into()))
    }

    /// Of an object's stamp: the value for `If-Match`.
    pub(super) fn entity_tag(&self) -> Option<String> {
        let tag = str::from_utf8(self.0.get(size_of::<u64>()..)?).ok()?;
        tag.bytes().all(|byte| byte.is_ascii_graphic()).then(|| format!("\"{tag}\""))
    }
}
