//! XDR's primitive types (RFC 4506), over reference-counted buffers.

use std::ops::Deref;

use bytes::{Buf, BufMut, Bytes, BytesMut};

/// Opaques of this size and more are sent from where they lie instead of being copied.
const SHARED_OPAQUE_BYTES_MIN: usize = 2 * 1024;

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

fn padding(length: usize) -> usize {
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

    pub fn get<T: Xdr>(&mut self) -> Result<T, XdrError> {
        T::decode(self)
    }

    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Up to `limit` of the bytes that come next.
    pub fn peek(&self, limit: usize) -> &[u8] {
        &self.rest[..limit.min(self.rest.len())]
    }

    /// A length, checked against `limit` and against the bytes present before anything is allocated.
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

/// Writes a message as a list of chunks, so that large payloads reach the socket without a copy.
#[derive(Clone, Debug, Default)]
pub struct Encoder {
    chunks: Vec<Bytes>,
    chunk_bytes: usize,
    tail: BytesMut,
}

impl Encoder {
    #[inline]
    pub fn new() -> Self {
        Self { tail: BytesMut::with_capacity(256), ..Self::default() }
    }

    pub fn of<T: Xdr>(value: &T) -> Self {
        let mut out = Self::new();
        out.put(value);
        out
    }

    pub fn put<T: Xdr>(&mut self, value: &T) -> &mut Self {
        value.encode(self);
        self
    }

    pub fn len(&self) -> usize {
        self.chunk_bytes + self.tail.len()
    }

    /// A variable-length opaque, copied.
    pub fn opaque(&mut self, bytes: &[u8]) {
        self.put(&(bytes.len() as u32));
        self.tail.put_slice(bytes);
        self.pad(bytes.len());
    }

    /// Fills up the last word of an opaque. Adding a whole word and cutting it back needs no `memset`.
    #[inline]
    fn pad(&mut self, length: usize) {
        let end = self.tail.len() + padding(length);
        if end > self.tail.len() {
            self.tail.put_u32(0);
            self.tail.truncate(end);
        }
    }

    /// Bytes that are XDR already.
    pub fn raw(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARED_OPAQUE_BYTES_MIN {
            return self.tail.put_slice(bytes);
        }
        self.chunk_bytes += self.tail.len() + bytes.len();
        if !self.tail.is_empty() {
            self.chunks.push(self.tail.split().freeze());
        }
        self.chunks.push(bytes.clone());
    }

    pub fn append(&mut self, other: Encoder) {
        other.chunks.iter().for_each(|chunk| self.raw(chunk));
        // Freezing allocates, so only what will be shared is frozen.
        if other.tail.len() < SHARED_OPAQUE_BYTES_MIN {
            self.tail.put_slice(&other.tail);
        } else {
            self.raw(&other.tail.freeze());
        }
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks.iter().map(|chunk| &chunk[..]).chain([&self.tail[..]])
    }

    pub fn into_chunks(self) -> impl Iterator<Item = Bytes> {
        self.chunks.into_iter().chain((!self.tail.is_empty()).then(|| self.tail.freeze()))
    }

    pub fn into_bytes(self) -> Bytes {
        if self.chunks.is_empty() {
            return self.tail.freeze();
        }
        self.copy_to_bytes()
    }

    /// The message in one allocation of just its size.
    pub fn copy_to_bytes(&self) -> Bytes {
        let mut whole = Vec::with_capacity(self.len());
        self.slices().for_each(|slice| whole.extend_from_slice(slice));
        whole.into()
    }
}

macro_rules! integers {
    ($($type:ty: $put:ident $get:ident),*) => {$(
        impl Xdr for $type {
            #[inline]
            fn encode(&self, out: &mut Encoder) {
                out.tail.$put(*self);
            }

            #[inline]
            fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
                input.rest.$get().map_err(|_| XdrError::Truncated)
            }
        }
    )*};
}
integers!(u32: put_u32 try_get_u32, i32: put_i32 try_get_i32, u64: put_u64 try_get_u64, i64: put_i64 try_get_i64);

impl Xdr for () {
    fn encode(&self, _: &mut Encoder) {}

    fn decode(_: &mut Decoder) -> Result<Self, XdrError> {
        Ok(())
    }
}

impl Xdr for bool {
    fn encode(&self, out: &mut Encoder) {
        out.put(&u32::from(*self));
    }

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
        out.tail.put_slice(self);
        out.pad(N);
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        if input.rest.len() < N + padding(N) {
            return Err(XdrError::Truncated);
        }
        let mut array = [0; N];
        input.rest.copy_to_slice(&mut array);
        input.rest.advance(padding(N));
        Ok(array)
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
        self.iter().for_each(|item| item.encode(out));
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        input.list(MAX).map(Self)
    }
}
