//! The commands on snapshots and quotas, and whole files by their paths.

use fanfs_control::quota::{DirectoryReport, Limits, QuotaQuery};
use fanfs_control::snapshot::{SnapshotQuery, SnapshotReport};
use fanfs_control::{Meter, Query, Task};
use fanfs_xdr::nfs4::{Claim, FileHandle, Status};
use serde::de::DeserializeOwned;

use super::{BOTH, Client, Cluster, READ, bytes, claiming, creating};

fn parsed<T: DeserializeOwned>(answer: anyhow::Result<bytes::Bytes>) -> Result<T, String> {
    answer.map(|json| serde_json::from_slice(&json).unwrap()).map_err(|error| format!("{error:#}"))
}

pub fn taking(path: &str, name: &str) -> SnapshotQuery {
    SnapshotQuery::Create { path: bytes(path), name: bytes(name) }
}

pub fn deleting(path: &str, name: &str) -> SnapshotQuery {
    SnapshotQuery::Delete { path: bytes(path), name: bytes(name) }
}

pub fn cloning(path: &str, name: &str, target: &str) -> SnapshotQuery {
    SnapshotQuery::Clone { path: bytes(path), name: bytes(name), target: bytes(target) }
}

impl Cluster {
    pub async fn ask_snapshot<T: DeserializeOwned>(&self, query: SnapshotQuery) -> Result<T, String> {
        parsed(self.server().answer(Query::Snapshot(query), &Meter::default()).await)
    }

    pub async fn snapshot(&self, query: SnapshotQuery) -> Result<SnapshotReport, String> {
        self.ask_snapshot(query).await
    }

    pub async fn ask_quota<T: DeserializeOwned>(&self, query: QuotaQuery) -> Result<T, String> {
        parsed(self.server().answer(Query::Quota(query), &Meter::default()).await)
    }

    pub async fn set_quota(&self, path: &str, bytes_limit: Option<u64>, files: Option<u64>) {
        let query = QuotaQuery::Set { path: bytes(path), limits: Limits { bytes: bytes_limit, files } };
        self.ask_quota::<DirectoryReport>(query).await.unwrap();
    }

    /// Bytes and files.
    pub async fn du(&self, path: &str) -> (u64, u64) {
        let report: DirectoryReport = self.ask_quota(QuotaQuery::Usage(bytes(path))).await.unwrap();
        (report.bytes, report.files)
    }

    /// What it has found about the store, beyond the count of inodes.
    pub async fn fsck(&self) -> Vec<String> {
        let (server, meter) = (self.server(), Meter::default());
        let findings = server
            .control()
            .jobs()
            .tasks
            .perform(Task::Check { discard_newer: false }, &meter)
            .await
            .unwrap()
            .findings;
        let is_about_store = |line: &String| {
            ["Inode", "Directory", "Entry", "Segment", "Object", "Corrected"]
                .iter()
                .any(|it| line.starts_with(it))
        };
        findings.into_iter().filter(is_about_store).collect()
    }
}

impl Client {
    pub async fn handle_at(&self, path: &str) -> Result<FileHandle, Status> {
        let mut handle = self.root().await;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            handle = self.lookup(&handle, name).await?;
        }
        Ok(handle)
    }

    /// Writes the start of a file by proxy, and makes the file if need be.
    pub async fn put(&self, path: &str, data: &[u8]) -> Result<FileHandle, Status> {
        let (directory, name) = path.rsplit_once('/').unwrap();
        let file = self.open(&self.handle_at(directory).await?, creating(name, BOTH)).await?;
        let written = if data.is_empty() { Ok(()) } else { self.write(&file, 0, data).await };
        self.close(&file).await?;
        self.stat(&file.handle).await?;
        written.map(|()| file.handle)
    }

    pub async fn contents(&self, handle: &FileHandle) -> Result<Vec<u8>, Status> {
        let file = self.open(handle, claiming(Claim::Fh, READ)).await?;
        let data = self.read(&file, 0, 1 << 20).await;
        self.close(&file).await.and(data)
    }

    pub async fn get(&self, path: &str) -> Result<Vec<u8>, Status> {
        self.contents(&self.handle_at(path).await?).await
    }

    pub async fn names(&self, directory: &FileHandle) -> Vec<String> {
        let (entries, is_all) = self.list(directory, super::listing(0, 1 << 16)).await.unwrap();
        assert!(is_all);
        entries.iter().map(|entry| String::from_utf8(entry.name.to_vec()).unwrap()).collect()
    }
}
