//! Listing a source for an import, a page of one directory at a time. Only a probe reads a byte of a file.

mod bucket;
mod directory;
mod holes;

use bytes::Bytes;
use fanfs_control::import::{Question, Scan, ScanReply};
use fanfs_control::{RemoteFault, Source};
use fanfs_xdr::List;

use super::Remotes;

impl Remotes {
    /// Answers a question about a source. `drives` are this node's, by their paths.
    pub async fn scan(&self, Scan { source, question }: Scan, drives: Vec<String>) -> ScanReply {
        let answer = async {
            match (source, question) {
                (Source::Directory(root), Question::Check) => {
                    let top = Bytes::from_static(b"/");
                    let resolve = move |_: &_| Ok(directory::resolve(&root, &drives));
                    let root = self.directories.run(&top, resolve).await??;
                    let top = self.directories.run(&root, directory::describe_top).await?;
                    Ok(ScanReply::Checked {
                        source: Source::Directory(root),
                        top: top.item,
                        warning: top.warning,
                    })
                }
                (Source::Directory(root), Question::List { path, cursor }) => self
                    .directories
                    .run(&root, move |top| directory::list(top, &path, &cursor))
                    .await
                    .map(ScanReply::Page),
                (Source::Directory(root), Question::Lacks { path, children }) => {
                    self.directories.run(&root, move |top| directory::lacks(top, &path, &children)).await
                }
                (Source::Directory(root), Question::Gates) => {
                    let path = root.clone();
                    self.directories
                        .run(&root, move |_| directory::gates_above(&path))
                        .await
                        .map(ScanReply::Gates)
                }
                // The listing has tried each file.
                (Source::Directory(_), Question::Probe { .. }) => Ok(ScanReply::Refused(List::default())),
                (Source::Prefix(name), question) => {
                    let prefix = self.buckets.open(&name)?;
                    match question {
                        Question::Check => bucket::check(&prefix, name).await,
                        Question::List { path, cursor } => {
                            bucket::list(&prefix, &path, cursor).await.map(ScanReply::Page)
                        }
                        Question::Lacks { path, children } => bucket::lacks(&prefix, &path, &children).await,
                        Question::Gates => Ok(ScanReply::Gates(List::default())),
                        Question::Probe { path, names } => bucket::probe(&prefix, &path, names.0).await,
                    }
                }
            }
        };
        answer.await.unwrap_or_else(|fault: RemoteFault| ScanReply::Failed { reason: fault.to_string() })
    }
}
