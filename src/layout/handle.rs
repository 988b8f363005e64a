//! The NFSv3 file handle in a layout: a signed capability that a data server checks without asking anyone.
//!
//! No handle outlives its term, so this form is not a stored format.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use super::{
    COPIES_MAX, ClusterId, DriveId, Epoch, FileId, ObjectId, Secret, SegmentIndex, Stripe, WriterId,
};

const FORMAT: u8 = 2;
const STORED_LENGTH_BYTES: usize = 6;
const DRIVE_BYTES: usize = 3;
const BODY_BYTES: usize = 34 + COPIES_MAX * DRIVE_BYTES + STORED_LENGTH_BYTES;
const SIGNATURE_BYTES: usize = Secret::SIGNATURE_BYTES;
/// How much of the cluster's id is signed: what fits one block of the hash, beside the body.
const CLUSTER_BYTES: usize = 64 - BODY_BYTES;
const _: () = assert!(BODY_BYTES + SIGNATURE_BYTES <= 64, "NFS3_FHSIZE");

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Rights: u8 {
        /// The holder may write as well as read.
        const WRITE = 1;
        /// The file ended where this object does, when the handle was made.
        const ENDS_FILE = 2;
        /// The handle is a server's, for a client without layouts or one whose own handle is out of date.
        const PROXY = 4;
        /// The stored length has its blocks set aside, so it may be written on a full drive.
        const RESERVED = 8;
        /// A data server has made the handle, to pass a call on to the next replica.
        const FORWARDED = 16;
        /// Reads go to the object's copy in a bucket or an imported source. The drive only keeps its fences.
        const REMOTE = 32;
        /// The file is in doubt, and the metadata server is to be told of the first write that arrives.
        const AWAITED = 64;
        /// Every call is redirected, because the file's quota is used up or its segment has no object yet.
        const CHECKED = 128;
    }
}

/// The drives to which a write is passed on, in order. Drive ids begin at 1 and fit 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Followers([u32; COPIES_MAX - 1]);

impl Followers {
    pub fn new(drives: impl IntoIterator<Item = DriveId>) -> Self {
        let mut drives = drives.into_iter();
        Self(std::array::from_fn(|_| drives.next().map_or(0, |drive| drive.0)))
    }

    pub fn iter(self) -> impl Iterator<Item = DriveId> {
        self.0.into_iter().take_while(|&drive| drive != 0).map(DriveId)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataHandle {
    pub file: FileId,
    pub segment: SegmentIndex,
    pub stripe: Stripe,
    /// The segment's object, or `None` for a hole. A hole is read only while the metadata server confirms it, and
    /// a write to it is redirected.
    pub object: Option<ObjectId>,
    pub drive: DriveId,
    pub followers: Followers,
    pub epoch: Epoch,
    pub rights: Rights,
    /// How many bytes the object is known to hold durably. If it is shorter or absent, it is lost.
    pub stored_length: u64,
    /// The write layout that the handle is from, if any. Such a handle is good for as long as that is held, wherever
    /// its segment goes.
    pub writer: Option<WriterId>,
}

#[derive(Clone)]
pub struct HandleKey {
    secret: Secret,
    cluster: ClusterId,
}

impl HandleKey {
    /// Derives the cluster's key for handles, which follows changes of `secret`.
    pub fn new(secret: &Secret, cluster: ClusterId) -> Self {
        Self { secret: secret.clone(), cluster }
    }

    /// Signs a body that has these bytes, by their index, whether or not they make a handle.
    #[cfg(test)]
    pub fn sign_anything(&self, byte_at: impl FnMut(usize) -> u8) -> Vec<u8> {
        self.with_signature((0..BODY_BYTES).map(byte_at).collect())
    }

    fn with_signature(&self, mut body: Vec<u8>) -> Vec<u8> {
        body.put_slice(&self.secret.sign(&self.message(&body)).to_le_bytes()[..SIGNATURE_BYTES]);
        body
    }

    /// The bytes that a handle's signature covers.
    fn message(&self, body: &[u8]) -> [u8; BODY_BYTES + CLUSTER_BYTES] {
        let mut message = [0; _];
        message[..BODY_BYTES].copy_from_slice(body);
        message[BODY_BYTES..].copy_from_slice(&self.cluster.0[..CLUSTER_BYTES]);
        message
    }
}

impl DataHandle {
    /// The file offsets that the handle reaches. The object's first byte is at `start`.
    pub fn range(&self) -> Range<u64> {
        self.stripe.range(self.segment)
    }

    /// The handle with which this one's drive calls the next.
    pub fn forwarded(&self) -> Option<Self> {
        let mut rest = self.followers.iter();
        let drive = rest.next()?;
        Some(Self {
            drive,
            followers: Followers::new(rest),
            rights: self.rights | Rights::FORWARDED,
            writer: None,
            ..*self
        })
    }

    pub fn sign(&self, key: &HandleKey) -> Bytes {
        let mut out = Vec::with_capacity(BODY_BYTES + SIGNATURE_BYTES);
        out.put_u8(FORMAT);
        out.put_u8(self.rights.bits());
        out.put_u16(self.segment.0 as u16);
        out.put_u16(self.stripe.units());
        for drive in [self.drive.0].into_iter().chain(self.followers.0) {
            out.put_uint(drive.into(), DRIVE_BYTES);
        }
        out.put_u64(self.file.0);
        out.put_u64(self.object.map_or(0, |object| object.0));
        out.put_u64(self.epoch.0);
        out.put_uint(self.stored_length, STORED_LENGTH_BYTES);
        out.put_u32(self.writer.map_or(0, |writer| writer.0));
        key.with_signature(out).into()
    }

    /// Decodes a handle, or returns `None` unless `key` signed exactly these bytes.
    pub fn verify(signed: &[u8], key: &HandleKey) -> Option<Self> {
        let (mut body, signature) = signed.split_at_checked(BODY_BYTES)?;
        let mut word = [0; size_of::<u128>()];
        word[..SIGNATURE_BYTES].copy_from_slice(<&[u8; SIGNATURE_BYTES]>::try_from(signature).ok()?);
        if !key.secret.verify(&key.message(body), u128::from_le_bytes(word)) || body.get_u8() != FORMAT {
            return None;
        }
        Some(Self {
            rights: Rights::from_bits(body.get_u8())?,
            segment: SegmentIndex(body.get_u16().into()),
            stripe: Stripe::from_units(body.get_u16())?,
            drive: DriveId(body.get_uint(DRIVE_BYTES) as u32),
            followers: Followers(std::array::from_fn(|_| body.get_uint(DRIVE_BYTES) as u32)),
            file: FileId(body.get_u64()),
            object: Some(ObjectId(body.get_u64())).filter(|object| object.0 != 0),
            epoch: Epoch(body.get_u64()),
            stored_length: body.get_uint(STORED_LENGTH_BYTES),
            writer: Some(WriterId(body.get_u32())).filter(|writer| writer.0 != 0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_signed_bytes_under_the_same_key_verify() {
        let key = |secret, cluster| {
            HandleKey::new(&Secret::from_text(&[secret; 32]).unwrap(), ClusterId([cluster; 16]))
        };
        let handle = DataHandle {
            file: FileId(7),
            segment: SegmentIndex(900),
            stripe: Stripe::DEFAULT,
            object: Some(ObjectId(9)),
            drive: DriveId(3),
            followers: Followers::new([DriveId(1 << 23), DriveId(5)]),
            epoch: Epoch(1 << 40),
            rights: Rights::WRITE,
            stored_length: 1 << 40,
            writer: Some(WriterId(u32::MAX)),
        };
        let chain = std::iter::successors(Some(handle), DataHandle::forwarded).map(|handle| handle.drive.0);
        assert_eq!(chain.collect::<Vec<_>>(), [3, 1 << 23, 5]);
        let signed = handle.sign(&key(b'a', 1));
        assert_eq!(DataHandle::verify(&signed, &key(b'a', 1)), Some(handle));
        assert_eq!(DataHandle::verify(&signed, &key(b'b', 1)), None);
        assert_eq!(DataHandle::verify(&signed, &key(b'a', 2)), None);
        for at in 0..signed.len() {
            let mut changed = signed.to_vec();
            changed[at] ^= 1;
            assert_eq!(DataHandle::verify(&changed, &key(b'a', 1)), None);
            assert_eq!(DataHandle::verify(&signed[..at], &key(b'a', 1)), None);
        }
    }
}
