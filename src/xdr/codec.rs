//! XDR's primitive types (RFC 4506), over reference-counted buffers.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use bytes::{Buf, Bytes};
use ipnet::IpNet;

use super::Encoder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum XdrError {
    #[error("the message ends early")]
    Truncated,
    #[error("a length of {length} is above the limit of {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("{value} is not a valid {name}")]
    BadValue { name: &'static str, value: u32 },
    #[error("a string is not valid text")]
    BadText,
}

/// A type with one XDR form.
pub trait Xdr: Sized {
    fn encode(&self, out: &mut Encoder);
    fn decode(input: &mut Decoder) -> Result<Self, XdrError>;

    fn to_bytes(&self) -> Bytes {
        Encoder::of(self).into_bytes()
    }

    fn from_bytes(bytes: Bytes) -> Result<Self, XdrError> {
        Decoder::new(bytes).get()
    }
}

#[inline]
pub fn padding(length: usize) -> usize {
    length.wrapping_neg() % 4
}

/// Reads a message. Opaques are slices of it: copy one before keeping it, or it pins the whole buffer.
#[derive(Clone, Debug)]
pub struct Decoder {
    rest: Bytes,
}

impl Decoder {
    pub fn new(bytes: Bytes) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    pub fn get<T: Xdr>(&mut self) -> Result<T, XdrError> {
        T::decode(self)
    }

    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Returns up to `limit` of the next bytes, without consuming them.
    pub fn peek(&self, limit: usize) -> &[u8] {
        &self.rest[..limit.min(self.rest.len())]
    }

    /// Reads so many bytes, and their padding.
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], XdrError> {
        let padded = self.rest.get(..N + padding(N)).ok_or(XdrError::Truncated)?;
        let bytes = *padded.first_chunk().ok_or(XdrError::Truncated)?;
        self.rest.advance(N + padding(N));
        Ok(bytes)
    }

    /// Reads a length, and checks it against `limit` and against the bytes present before anything is allocated.
    #[inline]
    fn length(&mut self, limit: usize, item_bytes_min: usize) -> Result<usize, XdrError> {
        let length = self.get::<u32>()? as usize;
        if length > limit {
            return Err(XdrError::TooLong { length, limit });
        }
        if length > self.rest.len() / item_bytes_min {
            return Err(XdrError::Truncated);
        }
        Ok(length)
    }

    #[inline]
    pub fn opaque(&mut self, limit: usize) -> Result<Bytes, XdrError> {
        let length = self.length(limit, 1)?;
        if length + padding(length) > self.rest.len() {
            return Err(XdrError::Truncated);
        }
        let bytes = self.rest.split_to(length);
        self.rest.advance(padding(length));
        Ok(bytes)
    }

    pub fn list<T: Xdr>(&mut self, limit: usize) -> Result<Vec<T>, XdrError> {
        (0..self.length(limit, 4)?).map(|_| self.get()).collect()
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Xdr for $type {
            #[inline]
            fn encode(&self, out: &mut Encoder) {
                out.copy(&self.to_be_bytes());
            }

            #[inline]
            fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
                input.take().map(Self::from_be_bytes)
            }
        }
    )*};
}
integers!(u32, i32, u64, i64);

impl Xdr for () {
    fn encode(&self, _: &mut Encoder) {}

    fn decode(_: &mut Decoder) -> Result<Self, XdrError> {
        Ok(())
    }
}

impl Xdr for bool {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        out.put(&u32::from(*self));
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        match input.get()? {
            0u32 => Ok(false),
            1 => Ok(true),
            value => Err(XdrError::BadValue { name: "bool", value }),
        }
    }
}

impl<const N: usize> Xdr for [u8; N] {
    fn encode(&self, out: &mut Encoder) {
        out.copy(self);
        out.pad(N);
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        input.take()
    }
}

/// `opaque<>`: bounded by the message that holds it, and never allocated for.
impl Xdr for Bytes {
    fn encode(&self, out: &mut Encoder) {
        out.put(&(self.len() as u32)).raw(self);
        out.pad(self.len());
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        input.opaque(usize::MAX)
    }
}

impl Xdr for String {
    fn encode(&self, out: &mut Encoder) {
        out.opaque(self.as_bytes());
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        String::from_utf8(input.get::<Bytes>()?.to_vec()).map_err(|_| XdrError::BadText)
    }
}

macro_rules! as_text {
    ($($type:ty),+) => {$(
        impl Xdr for $type {
            fn encode(&self, out: &mut Encoder) {
                out.put(&self.to_string());
            }

            fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
                input.get::<String>()?.parse().map_err(|_| XdrError::BadText)
            }
        }
    )+};
}

as_text!(SocketAddr, IpAddr, IpNet);

impl<T: Xdr> Xdr for Option<T> {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.is_some());
        if let Some(value) = self {
            out.put(value);
        }
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        input.get::<bool>()?.then(|| input.get()).transpose()
    }
}

/// `opaque<MAX>`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Opaque<const MAX: usize>(pub Bytes);

impl<const MAX: usize> Deref for Opaque<MAX> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<const MAX: usize> Xdr for Opaque<MAX> {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.0);
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        input.opaque(MAX).map(Self)
    }
}

/// `T<MAX>`. There is no unbounded list: a short item can be much larger in memory than on the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T, const MAX: usize>(pub Vec<T>);

impl<T, const MAX: usize> Default for List<T, MAX> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T, const MAX: usize> Deref for List<T, MAX> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T, const MAX: usize> FromIterator<T> for List<T, MAX> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T: Xdr, const MAX: usize> Xdr for List<T, MAX> {
    fn encode(&self, out: &mut Encoder) {
        out.put(&(self.len() as u32));
        for item in self.iter() {
            item.encode(out);
        }
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        input.list(MAX).map(Self)
    }
}
