//! The reader against a plain model of record marking, however the stream is cut into reads.

use bytes::BufMut;
use fanfs_testkit::fuzz::{cases, rounds};
use proptest::collection::vec;
use proptest::prelude::*;

use super::limits::SMALL_RECORD_BYTES_MAX;
use super::reader::{Next, Reader};
use super::*;

const LIMIT: usize = 150_000;

/// The whole records of a stream, and whether a fault follows them.
fn model(mut stream: &[u8]) -> (Vec<Bytes>, bool) {
    let (mut records, mut record) = (Vec::new(), Vec::new());
    while let Some((mark, rest)) = stream.split_first_chunk() {
        let mark = u32::from_be_bytes(*mark);
        let length = (mark & !LAST_FRAGMENT) as usize;
        if record.len() + length > LIMIT {
            return (records, true);
        }
        let Some((bytes, rest)) = rest.split_at_checked(length) else { break };
        record.extend_from_slice(bytes);
        if mark & LAST_FRAGMENT != 0 {
            records.push(std::mem::take(&mut record).into());
        }
        stream = rest;
    }
    (records, false)
}

fn read(mut stream: &[u8], read_sizes: &[usize]) -> (Vec<Bytes>, bool) {
    let (mut reader, mut records) = (Reader::new(LIMIT), Vec::new());
    let mut read_sizes = read_sizes.iter().cycle();
    let mut announced = None;
    loop {
        match reader.next() {
            Err(_) => return (records, true),
            Ok(Next::Record(record)) => {
                if let Some((bytes_max, start)) = announced.take() {
                    assert!((SMALL_RECORD_BYTES_MAX..=bytes_max).contains(&record.len()));
                    assert_eq!(record.first_chunk(), Some(&start));
                    assert!(record.len() < bytes_max || record.as_ptr_range().end.addr() % 4096 == 0);
                }
                records.push(record);
            }
            Ok(Next::Large { bytes_max, start }) => {
                assert_eq!(announced.replace((bytes_max, start)), None);
                reader.admit(bytes_max);
            }
            Ok(Next::Incomplete) if stream.is_empty() => return (records, false),
            Ok(Next::Incomplete) => {
                let size = *read_sizes.next().unwrap();
                if size.is_multiple_of(5) {
                    reader.shrink();
                }
                let mut space = reader.space();
                let bytes = size.min(stream.len()).min(space.chunk_mut().len());
                assert_ne!(bytes, 0);
                space.put_slice(stream.split_off(..bytes).unwrap());
                reader.filled(bytes);
            }
        }
    }
}

fn piece() -> impl Strategy<Value = Vec<u8>> {
    let length = prop_oneof![0..9usize, 0..3000usize, 16_380..16_390usize, 0..120_000usize];
    prop_oneof![
        30 => (length, any::<bool>()).prop_map(|(length, is_last)| fragment(&pattern(length, length), is_last)),
        1 => vec(any::<u8>(), 1..9),
    ]
}

#[test]
fn the_reader_agrees_with_the_model_on_fuzzed_streams() {
    rounds(1, |seed| {
        proptest!(cases(seed), |(
            pieces in vec(piece(), 0..20),
            mut read_sizes in vec(prop_oneof![1..9usize, 1..100_000usize], 0..6)
        )| {
            read_sizes.push(777);
            let stream = pieces.concat();
            prop_assert!(read(&stream, &read_sizes) == model(&stream));
        });
    });
}
