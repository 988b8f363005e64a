//! Cuts a byte stream into records (RFC 5531 section 11).
//!
//! One read fills a buffer with many small records, which are sliced from it without a copy. A large record
//! is read straight into a buffer of its own. That buffer is allocated only after the record's first part
//! has arrived and the caller has agreed, so a length alone claims nothing.

use bytes::buf::Limit;
use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::limits::{FRAGMENTS_MAX, READ_BUFFER_BYTES, SMALL_RECORD_BYTES_MAX};

pub const MARK_BYTES: usize = 4;
pub const LAST_FRAGMENT: u32 = 1 << 31;
const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("a record is longer than {0} bytes")]
    TooLong(usize),
    #[error("a record has more than {FRAGMENTS_MAX} fragments")]
    TooManyFragments,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Record(Bytes),
    /// A record of up to `bytes_max` has begun with `start`. It goes on after [`Reader::admit`].
    Large {
        bytes_max: usize,
        start: [u8; 8],
    },
    /// No record is whole yet. Read more into [`Reader::space`].
    Incomplete,
}

#[derive(Clone, Copy, Debug)]
struct Fragment {
    missing_bytes: usize,
    is_last: bool,
}

#[derive(Debug, Default)]
pub struct Reader {
    record_bytes_max: usize,
    input: BytesMut,
    /// What has been gathered of a record that is large or fragmented.
    record: BytesMut,
    fragment: Option<Fragment>,
    fragment_count: usize,
    is_admitted: bool,
}

impl Reader {
    pub fn new(record_bytes_max: usize) -> Self {
        Self { record_bytes_max, ..Self::default() }
    }

    pub fn next(&mut self) -> Result<Next, RecordError> {
        while let Some(fragment) = self.current_fragment()? {
            let present = fragment.missing_bytes.min(self.input.len());
            let is_whole = present == fragment.missing_bytes;
            if is_whole && fragment.is_last && self.record.is_empty() && !self.is_admitted {
                let record = self.input.split_to(present);
                return Ok(self.finish(record));
            }
            if !self.is_admitted && self.record.len() + present > SMALL_RECORD_BYTES_MAX {
                return Ok(self.announce(fragment));
            }
            if is_whole || self.is_admitted {
                self.record.extend_from_slice(&self.input[..present]);
                self.input.advance(present);
                self.fragment =
                    Some(Fragment { missing_bytes: fragment.missing_bytes - present, ..fragment });
            }
            if !is_whole {
                break;
            }
            if fragment.is_last {
                let record = std::mem::take(&mut self.record);
                return Ok(self.finish(record));
            }
            self.fragment = None;
        }
        Ok(Next::Incomplete)
    }

    fn current_fragment(&mut self) -> Result<Option<Fragment>, RecordError> {
        if self.fragment.is_none()
            && let Ok(mark) = self.input.try_get_u32()
        {
            let missing_bytes = (mark & !LAST_FRAGMENT) as usize;
            if self.record.len() + missing_bytes > self.record_bytes_max {
                return Err(RecordError::TooLong(self.record_bytes_max));
            }
            self.fragment_count += 1;
            if self.fragment_count > FRAGMENTS_MAX {
                return Err(RecordError::TooManyFragments);
            }
            self.fragment = Some(Fragment { missing_bytes, is_last: mark & LAST_FRAGMENT != 0 });
        }
        Ok(self.fragment)
    }

    fn announce(&self, fragment: Fragment) -> Next {
        let mut start = [0; 8];
        Buf::chain(&self.record[..], &self.input[..]).copy_to_slice(&mut start);
        let known_bytes = self.record.len() + fragment.missing_bytes;
        Next::Large { bytes_max: if fragment.is_last { known_bytes } else { self.record_bytes_max }, start }
    }

    fn finish(&mut self, record: BytesMut) -> Next {
        self.fragment = None;
        self.fragment_count = 0;
        self.is_admitted = false;
        Next::Record(record.freeze())
    }

    /// Allocates for the record that [`Next::Large`] announced.
    ///
    /// It is to end where a page does. A WRITE's data comes last, so whole pages of it can go straight to a disk.
    pub fn admit(&mut self, bytes_max: usize) {
        let mut buffer = BytesMut::with_capacity(bytes_max + PAGE_BYTES);
        let end = buffer.as_ptr().addr() + bytes_max;
        let skipped = end.next_multiple_of(PAGE_BYTES) - end;
        buffer.put_bytes(0, skipped);
        buffer.advance(skipped);
        buffer.extend_from_slice(&self.record);
        self.record = buffer;
        self.is_admitted = true;
    }

    /// The buffer for the next bytes of the stream, after [`Next::Incomplete`]. Report them with [`Self::filled`].
    pub fn space(&mut self) -> Limit<&mut BytesMut> {
        if let Some(fragment) = self.fragment.filter(|_| self.is_admitted) {
            return (&mut self.record).limit(fragment.missing_bytes);
        }
        let spare_bytes = self.input.capacity() - self.input.len();
        if spare_bytes < SMALL_RECORD_BYTES_MAX && !self.input.try_reclaim(READ_BUFFER_BYTES / 2) {
            let rest = std::mem::replace(&mut self.input, BytesMut::with_capacity(READ_BUFFER_BYTES));
            self.input.extend_from_slice(&rest);
        }
        (&mut self.input).limit(READ_BUFFER_BYTES)
    }

    pub fn filled(&mut self, bytes: usize) {
        if let Some(fragment) = self.fragment.as_mut().filter(|_| self.is_admitted) {
            fragment.missing_bytes -= bytes;
        }
    }

    pub fn is_inside_record(&self) -> bool {
        self.fragment_count > 0 || !self.input.is_empty()
    }

    /// Frees the read buffer of a connection that has gone quiet.
    pub fn shrink(&mut self) {
        self.input = BytesMut::from(&self.input[..]);
    }
}
