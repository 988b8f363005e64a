//! Buckets and imported folders: the storage behind the drives.
