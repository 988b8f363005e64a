//! Why an operation did not happen, and the NFS status that says so.

use std::fmt::Debug;

use fanfs_xdr::nfs4::Status;

/// A refusal by the namespace or the data layer, in POSIX's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FsError {
    #[error("no such file or directory")]
    NotFound,
    #[error("the name exists")]
    Exists,
    #[error("not a directory")]
    NotDirectory,
    #[error("is a directory")]
    IsDirectory,
    #[error("is a symbolic link")]
    IsSymlink,
    #[error("not a regular file")]
    IsSpecial,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("permission denied")]
    Denied,
    #[error("operation not permitted")]
    NotPermitted,
    #[error("invalid argument")]
    Invalid,
    #[error("not a valid name")]
    BadName,
    #[error("the name is too long")]
    NameTooLong,
    #[error("too many links")]
    TooManyLinks,
    #[error("the file would be too large")]
    TooLarge,
    #[error("no such extended attribute")]
    NoXattr,
    #[error("the extended attribute is too large")]
    XattrTooLarge,
    #[error("no space left")]
    NoSpace,
    #[error("the quota is exceeded")]
    OverQuota,
    #[error("a snapshot is read-only")]
    ReadOnly,
    #[error("the file no longer exists")]
    Stale,
    #[error("input/output error; the metadata server's log has the cause")]
    Io,
    #[error("the directory lies too deep; move one of those above it further up")]
    TooDeep,
    /// The operation cannot go on yet, and is run again when something has moved.
    #[error("a data server that holds the file is not answering")]
    Wait,
    /// Clients may still be reclaiming state that the operation could conflict with.
    #[error("clients are still reclaiming their state")]
    Grace,
    /// The transaction needs a row or a lock that it cannot wait for. It is run again whatever its body
    /// returns, so no caller of a transaction sees this.
    #[error("the transaction is run again")]
    Restart,
}

impl FsError {
    /// Takes a wait for success. That suits background work, which comes round again by itself.
    pub fn unless_wait(self) -> Result<(), Self> {
        if self == Self::Wait { Ok(()) } else { Err(self) }
    }
}

/// Quotes a name or path for a message, so that it is safe for a terminal.
pub fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(text))
}

impl From<FsError> for Status {
    fn from(error: FsError) -> Self {
        match error {
            FsError::NotFound => Self::NoEnt,
            FsError::Exists => Self::Exist,
            FsError::NotDirectory => Self::NotDir,
            FsError::IsDirectory => Self::IsDir,
            FsError::IsSymlink => Self::Symlink,
            FsError::IsSpecial => Self::WrongType,
            FsError::NotEmpty => Self::NotEmpty,
            FsError::Denied => Self::Access,
            FsError::NotPermitted => Self::Perm,
            FsError::Invalid => Self::Inval,
            FsError::BadName => Self::BadName,
            FsError::NameTooLong | FsError::TooDeep => Self::NameTooLong,
            FsError::TooManyLinks => Self::MLink,
            FsError::TooLarge => Self::FBig,
            FsError::NoXattr => Self::NoXattr,
            FsError::XattrTooLarge => Self::XattrTooBig,
            FsError::NoSpace => Self::NoSpc,
            FsError::OverQuota => Self::DQuot,
            FsError::ReadOnly => Self::RoFs,
            FsError::Stale => Self::Stale,
            FsError::Io => Self::Io,
            // Not LAYOUTTRYLATER, after which Linux would send the data through this server.
            FsError::Wait | FsError::Restart => Self::Delay,
            FsError::Grace => Self::Grace,
        }
    }
}

/// An error that may mean no more than [`FsError::Wait`] does.
pub trait MayWait: From<FsError> {
    fn is_wait(&self) -> bool;
}

impl MayWait for FsError {
    fn is_wait(&self) -> bool {
        *self == Self::Wait
    }
}

impl MayWait for Status {
    fn is_wait(&self) -> bool {
        *self == Self::Delay
    }
}
