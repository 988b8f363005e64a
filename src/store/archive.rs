//! The file that holds a backup: a magic line, a version, and the pages of an export.
//!
//! Each page has its length before it and a BLAKE3 hash after it. That is keyed with the hash before, so a
//! page cannot be dropped, moved or taken from another backup. The last page says that it is the last.

use std::io::{self, Read, Write};

use anyhow::{Context, bail, ensure};
use fanfs_control::BackupPage;
use fanfs_xdr::Xdr;

use super::check_format;

const MAGIC: &[u8; 13] = b"fanfs backup\n";
const VERSION: u32 = 1;
/// What a control link can carry.
const PAGE_BYTES_MAX: usize = 16 << 20;

pub struct ArchiveWriter<W> {
    out: W,
    hash: [u8; 32],
}

impl<W: Write> ArchiveWriter<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(MAGIC)?;
        out.write_all(&VERSION.to_be_bytes())?;
        Ok(Self { out, hash: [0; 32] })
    }

    pub fn get_mut(&mut self) -> &mut W {
        &mut self.out
    }

    pub fn write(&mut self, page: &BackupPage) -> io::Result<()> {
        let bytes = page.to_bytes();
        self.hash = blake3::keyed_hash(&self.hash, &bytes).into();
        [&(bytes.len() as u32).to_be_bytes()[..], &bytes, &self.hash]
            .into_iter()
            .try_for_each(|part| self.out.write_all(part))
    }
}

pub struct ArchiveReader<R> {
    input: R,
    hash: [u8; 32],
    position: u64,
}

impl<R: Read> ArchiveReader<R> {
    pub fn new(input: R) -> anyhow::Result<Self> {
        let mut reader = Self { input, hash: [0; 32], position: MAGIC.len() as u64 };
        let mut magic = Vec::new();
        reader.input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        ensure!(magic == MAGIC, "it is not a backup of fanfs");
        let version = u32::from_be_bytes(reader.array()?);
        ensure!(version == VERSION, "it has version {version}, and this fanfs reads version {VERSION}");
        Ok(reader)
    }

    /// Reads the next page. It is called until one is the last.
    pub fn read(&mut self) -> anyhow::Result<BackupPage> {
        let length = u32::from_be_bytes(self.array()?) as usize;
        ensure!(length <= PAGE_BYTES_MAX, "it is damaged: a page's length is impossible");
        let mut bytes = vec![0; length];
        self.fill(&mut bytes)?;
        self.hash = blake3::keyed_hash(&self.hash, &bytes).into();
        ensure!(self.array()? == self.hash, "it is damaged: a checksum is wrong");
        let page = BackupPage::from_bytes(bytes.into()).context("it is damaged")?;
        check_format(page.format)?;
        ensure!(!page.is_last || self.input.read(&mut [0])? == 0, "it is damaged: bytes follow its end");
        Ok(page)
    }

    /// How many bytes it has read.
    pub fn position(&self) -> u64 {
        self.position
    }

    fn array<const N: usize>(&mut self) -> anyhow::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> anyhow::Result<()> {
        self.position += bytes.len() as u64;
        match self.input.read_exact(bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!("it is incomplete"),
            outcome => Ok(outcome?),
        }
    }
}

#[cfg(test)]
mod tests {
    use fanfs_control::RowChange;
    use fanfs_xdr::List;

    use super::*;
    use crate::FORMAT_VERSION;

    fn read_all(file: &[u8]) -> anyhow::Result<Vec<BackupPage>> {
        let (mut reader, mut pages) = (ArchiveReader::new(file)?, Vec::<BackupPage>::new());
        while !pages.last().is_some_and(|page| page.is_last) {
            pages.push(reader.read()?);
        }
        Ok(pages)
    }

    #[test]
    fn no_flipped_cut_or_fuzzed_file_goes_unnoticed() {
        let pages = [false, false, true].map(|is_last| BackupPage {
            format: FORMAT_VERSION,
            taken_at: Default::default(),
            changes: List(vec![RowChange { key: "key".into(), value: Some("value".into()) }]),
            is_last,
        });
        let mut file = Vec::new();
        let mut writer = ArchiveWriter::new(&mut file).unwrap();
        pages.iter().for_each(|page| writer.write(page).unwrap());
        assert_eq!(read_all(&file).unwrap(), pages);

        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 1;
            assert!(read_all(&changed).is_err() && read_all(&file[..at]).is_err(), "byte {at}");
        }
        let (header, frames) = file.split_at(MAGIC.len() + 4);
        assert!(read_all(&[header, &frames[frames.len() / 3..]].concat()).is_err());
        assert!(read_all(&[&file[..], &[0]].concat()).is_err());
        fanfs_testkit::fuzz::rounds(100, |_| {
            let changed = fanfs_testkit::fuzz::damaged(&file);
            assert!(changed == file || read_all(&changed).is_err());
        });
    }
}
