//! What a rule asks of a file besides its path.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use fanfs_xdr::{Decoder, Encoder, List, Xdr, XdrError, xdr_struct};
use globset::{Glob, GlobSet};

/// The most names, owners, groups or tags in one rule.
pub const CHOICES_MAX: usize = 256;

xdr_struct! {
    /// The conditions of a rule, all of which must hold. A list holds if it is empty, or if one of its items does.
    #[derive(Default)]
    pub struct Filter {
        pub names: Patterns,
        pub min_size: Option<u64>,
        pub max_size: Option<u64>,
        pub owners: List<u32, CHOICES_MAX>,
        pub groups: List<u32, CHOICES_MAX>,
        pub tags: List<String, CHOICES_MAX>,
        pub idle_seconds: Option<u64>,
    }
}

/// A file or directory, as rules see it.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub path: &'a [Bytes],
    /// The subject's own tags, and those of the directories above it.
    pub tags: &'a [Bytes],
    /// What is known of a file. A directory has none, and matches only the rules that hold for every file in it.
    pub file: Option<FileFacts>,
}

#[derive(Clone, Copy, Default)]
pub struct FileFacts {
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub idle_seconds: u64,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.tags.is_empty() && !self.looks_at_files()
    }

    fn looks_at_files(&self) -> bool {
        !(self.names.texts.is_empty() && self.owners.is_empty() && self.groups.is_empty())
            || self.min_size.or(self.max_size).or(self.idle_seconds).is_some()
    }

    /// Whether the filter holds, or would once the file has been idle long enough.
    pub(super) fn holds_in_time(&self, subject: &Subject) -> bool {
        let is_among = |ids: &[u32], id| ids.is_empty() || ids.contains(&id);
        let fits = |file: FileFacts| {
            (self.min_size.unwrap_or(0)..=self.max_size.unwrap_or(u64::MAX)).contains(&file.size)
                && is_among(&self.owners, file.uid)
                && is_among(&self.groups, file.gid)
                && subject.path.last().is_some_and(|name| self.names.admit(name))
        };
        (self.tags.is_empty() || self.tags.iter().any(|tag| subject.tags.iter().any(|own| own == tag)))
            && subject.file.map_or_else(|| !self.looks_at_files(), fits)
    }
}

/// Splits the value of a tag attribute.
pub fn split_tags(value: &Bytes) -> impl Iterator<Item = Bytes> {
    let tags = value.split(|&byte| byte == b',' || byte == 0 || byte.is_ascii_whitespace());
    tags.filter(|tag| !tag.is_empty()).map(|tag| value.slice_ref(tag))
}

/// Shell patterns for the last part of a path.
#[derive(Clone, Default)]
pub struct Patterns {
    texts: List<String, CHOICES_MAX>,
    compiled: GlobSet,
}

impl Patterns {
    pub fn new(texts: List<String, CHOICES_MAX>) -> Result<Self, globset::Error> {
        let globs = texts.iter().map(|text| Glob::new(text)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { compiled: GlobSet::new(globs)?, texts })
    }

    pub fn texts(&self) -> &[String] {
        &self.texts
    }

    fn admit(&self, name: &[u8]) -> bool {
        self.texts.is_empty() || self.compiled.is_match(OsStr::from_bytes(name))
    }
}

impl PartialEq for Patterns {
    fn eq(&self, other: &Self) -> bool {
        self.texts == other.texts
    }
}

impl Eq for Patterns {}

impl fmt::Debug for Patterns {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.texts().fmt(out)
    }
}

impl Xdr for Patterns {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.texts);
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        Self::new(input.get()?).map_err(|_| XdrError::BadText)
    }
}
