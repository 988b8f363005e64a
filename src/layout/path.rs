//! Paths from the root of the namespace, as exports, policies and commands name them.

use std::fmt;

use bytes::Bytes;
use fanfs_xdr::{Decoder, Encoder, Xdr, XdrError};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NamespacePath(Vec<Bytes>);

impl NamespacePath {
    /// Parses a path, dropping repeated slashes and `.`. Returns `None` if it has a `..` or a NUL.
    pub fn parse(path: &[u8]) -> Option<Self> {
        let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let checked =
            names.map(|name| (name != b".." && !name.contains(&0)).then(|| Bytes::copy_from_slice(name)));
        checked.collect::<Option<_>>().map(Self)
    }

    pub fn names(&self) -> &[Bytes] {
        &self.0
    }
}

impl Xdr for NamespacePath {
    fn encode(&self, out: &mut Encoder) {
        out.put(&Bytes::from(self.0.join(&b'/')));
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        Self::parse(&input.get::<Bytes>()?).ok_or(XdrError::BadText)
    }
}

impl fmt::Display for NamespacePath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return out.write_str("/");
        }
        self.0.iter().try_for_each(|name| write!(out, "/{}", String::from_utf8_lossy(name).escape_debug()))
    }
}
