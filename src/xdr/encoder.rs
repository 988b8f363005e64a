//! Writes a message as a list of chunks, so that large payloads reach the socket without a copy.

use std::mem;

use bytes::Bytes;

use super::{Xdr, padding};

/// The size from which an opaque is sent from where it lies instead of being copied.
const SHARED_BYTES_MIN: usize = 2 * 1024;
const WORD_BYTES: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Encoder {
    /// Each payload, after the bytes that lead up to it.
    payloads: Vec<(Vec<u8>, Bytes)>,
    bytes_before_tail: usize,
    tail: Vec<u8>,
}

/// A placeholder for a number that is known only once what follows it has been written.
#[derive(Clone, Copy, Debug)]
pub struct Word {
    payloads_before: usize,
    offset: usize,
}

impl Encoder {
    #[inline]
    pub fn new() -> Self {
        Self::with_capacity(256)
    }

    #[inline]
    pub fn with_capacity(bytes: usize) -> Self {
        Self { tail: Vec::with_capacity(bytes), ..Self::default() }
    }

    pub fn of<T: Xdr>(value: &T) -> Self {
        let mut out = Self::new();
        out.put(value);
        out
    }

    #[inline]
    pub fn put<T: Xdr>(&mut self, value: &T) -> &mut Self {
        value.encode(self);
        self
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes_before_tail + self.tail.len()
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.tail.reserve(bytes);
    }

    #[inline]
    pub(super) fn copy(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    /// Adds a variable-length opaque, copying its bytes.
    #[inline]
    pub fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.put(&(bytes.len() as u32)).copy(bytes);
        self.pad(bytes.len());
        self
    }

    /// Adds a variable-length opaque that holds the XDR which `write` adds.
    #[inline]
    pub fn nest(&mut self, write: impl FnOnce(&mut Self)) -> &mut Self {
        let (length, start) = (self.blank_word(), self.len());
        write(self);
        self.fill(length, (self.len() - start) as u32);
        self
    }

    /// Fills up the last word of an opaque. Adding a whole word and truncating it needs no `memset`.
    #[inline]
    pub fn pad(&mut self, length: usize) {
        let end = self.tail.len() + padding(length);
        if end > self.tail.len() {
            self.copy(&[0; WORD_BYTES]);
            self.tail.truncate(end);
        }
    }

    #[inline]
    pub fn blank_word(&mut self) -> Word {
        self.put(&0u32).last_word()
    }

    /// The number that was just put.
    #[inline]
    pub fn last_word(&self) -> Word {
        Word { payloads_before: self.payloads.len(), offset: self.tail.len() - WORD_BYTES }
    }

    #[inline]
    pub fn fill(&mut self, word: Word, value: u32) {
        let bytes = self.payloads.get_mut(word.payloads_before).map_or(&mut self.tail, |(lead, _)| lead);
        bytes[word.offset..][..WORD_BYTES].copy_from_slice(&value.to_be_bytes());
    }

    /// Takes back `word` and all that follows it.
    pub fn cut_at(&mut self, word: Word) {
        while self.payloads.len() > word.payloads_before
            && let Some((lead, payload)) = self.payloads.pop()
        {
            self.bytes_before_tail -= lead.len() + payload.len();
            self.tail = lead;
        }
        self.tail.truncate(word.offset);
    }

    /// Empties the encoder, and keeps its buffer.
    pub fn clear(&mut self) {
        self.cut_at(Word { payloads_before: 0, offset: 0 });
    }

    /// Adds bytes that are XDR already.
    #[inline]
    pub fn raw(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARED_BYTES_MIN { self.copy(bytes) } else { self.share(bytes.clone()) }
    }

    fn share(&mut self, payload: Bytes) {
        self.bytes_before_tail += self.tail.len() + payload.len();
        self.payloads.push((mem::take(&mut self.tail), payload));
    }

    /// Appends `other`, sharing its payloads and copying everything else.
    pub fn extend(&mut self, other: &Self) {
        for (lead, payload) in &other.payloads {
            self.copy(lead);
            self.share(payload.clone());
        }
        self.copy(&other.tail);
    }

    pub fn append(&mut self, mut other: Self) {
        if other.tail.len() >= SHARED_BYTES_MIN {
            let tail = mem::take(&mut other.tail);
            other.share(tail.into());
        }
        self.extend(&other);
    }

    /// The whole message, unless it shares a payload.
    pub fn as_slice(&self) -> Option<&[u8]> {
        self.payloads.is_empty().then_some(&self.tail)
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.payloads.iter().flat_map(|(lead, payload)| [&lead[..], payload]).chain([&self.tail[..]])
    }

    pub fn into_chunks(self) -> impl Iterator<Item = Bytes> {
        let chunks = self.payloads.into_iter().flat_map(|(lead, payload)| [lead.into(), payload]);
        chunks.chain([self.tail.into()]).filter(|chunk: &Bytes| !chunk.is_empty())
    }

    pub fn into_bytes(self) -> Bytes {
        if self.payloads.is_empty() { self.tail.into() } else { self.copy_to_bytes() }
    }

    /// The message in one allocation of just its size.
    pub fn copy_to_bytes(&self) -> Bytes {
        let mut whole = Vec::with_capacity(self.len());
        for slice in self.slices() {
            whole.extend_from_slice(slice);
        }
        whole.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_can_be_filled_or_taken_back_across_a_shared_payload() {
        let (mut out, payload) = (Encoder::new(), Bytes::from(vec![9; SHARED_BYTES_MIN + 1]));
        let first = out.blank_word();
        out.nest(|out| _ = out.put(&payload));
        let second = out.blank_word();
        out.put(&payload).fill(first, 7);
        out.cut_at(second);
        assert_eq!(out.copy_to_bytes(), Encoder::of(&7u32).put(&payload.to_bytes()).copy_to_bytes());
        out.cut_at(first);
        assert_eq!((out.len(), out.as_slice()), (0, Some(&[][..])));
    }
}
