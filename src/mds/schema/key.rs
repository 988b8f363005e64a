//! Keys, and the values that they are made of.

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Deref;

use fanfs_layout::{DriveId, Epoch, FileId, ObjectId, SegmentIndex, Timestamp};
use smallvec::SmallVec;

use super::inode::Cookie;
use super::object::Priority;
use super::remote::SourceFile;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(SmallVec<[u8; 48]>);

impl Deref for Key {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Key {
    fn from(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }
}

/// The part of a key that is any bytes. It comes last.
pub enum Text {}

/// A value that can stand for the part `K` of a key.
pub trait KeyOf<K> {
    fn append_to(self, key: &mut Key);
}

impl KeyOf<()> for () {
    fn append_to(self, _: &mut Key) {}
}

impl<T: AsRef<[u8]> + ?Sized> KeyOf<Text> for &T {
    fn append_to(self, key: &mut Key) {
        key.0.extend_from_slice(self.as_ref());
    }
}

impl KeyOf<u64> for u64 {
    fn append_to(self, key: &mut Key) {
        key.0.extend_from_slice(&self.to_be_bytes());
    }
}
macro_rules! numbers {
    ($($id:ty),+) => {$(
        impl KeyOf<$id> for $id {
            fn append_to(self, key: &mut Key) {
                u64::from(self.0).append_to(key);
            }
        }
    )+};
}

numbers!(FileId, ObjectId, DriveId, Epoch, SegmentIndex, Cookie, SourceFile);

impl KeyOf<Priority> for Priority {
    fn append_to(self, key: &mut Key) {
        (self as u64).append_to(key);
    }
}

impl KeyOf<Timestamp> for Timestamp {
    fn append_to(self, key: &mut Key) {
        (self.seconds.max(0) as u64).append_to(key);
        u64::from(self.nanoseconds).append_to(key);
    }
}

impl<A, B, X: KeyOf<A>, Y: KeyOf<B>> KeyOf<(A, B)> for (X, Y) {
    fn append_to(self, key: &mut Key) {
        self.0.append_to(key);
        self.1.append_to(key);
    }
}

impl<A, B, C, X: KeyOf<A>, Y: KeyOf<B>, Z: KeyOf<C>> KeyOf<(A, B, C)> for (X, Y, Z) {
    fn append_to(self, key: &mut Key) {
        self.0.append_to(key);
        self.1.append_to(key);
        self.2.append_to(key);
    }
}
