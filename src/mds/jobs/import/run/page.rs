//! One page of a source's directory, from what the data server has listed to the names that are merged.

use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{Question, ScanReply, Scanned, Skipped, SourcePage, below};
use fanfs_xdr::List;

use super::{Ahead, Run, Visit};
use crate::jobs::import::gates::confine;
use crate::jobs::import::merge::{Merged, Outcome, Place};
use crate::jobs::import::mounts::{ACCEPT_EMPTY, NO_MOUNT_POINT};
use crate::jobs::import::scanner::Scanner;

/// The directories in which NetApp's, Dell's and ZFS's servers show their snapshots, each a whole copy of the tree.
const SNAPSHOT_DIRECTORIES: [&[u8]; 2] = [b".snapshot", b".zfs"];

const IS_SNAPSHOTS: &str = "it is left out, as it holds the NAS's snapshots; --with-snapshots imports it";

const IS_UNEXPLAINED: &str = "its ctime has changed for no reason that shows, so snapshots, clones and edited files \
    cannot read it. If its bytes are the same, add --trust-mtime";

impl<S: Scanner> Run<'_, S> {
    pub(super) fn leave_out_snapshots(&self, path: &[u8], page: &mut SourcePage) {
        if self.query.takes_snapshots || !matches!(self.job.source, Source::Directory(_)) {
            return;
        }
        let holds_snapshots = |name: &Bytes| SNAPSHOT_DIRECTORIES.contains(&&name[..]);
        let listed = page.entries.0.extract_if(.., |it| it.item.is_directory() && holds_snapshots(&it.name));
        let unreadable = page.skipped.0.extract_if(.., |it| holds_snapshots(&it.name));
        for name in listed.map(|it| it.name).chain(unreadable.map(|it| it.name)) {
            self.warn(&below(path, &name), IS_SNAPSHOTS);
        }
    }

    /// Leaves out the directories that are mount points no more. They must not get the attributes of the bare ones.
    async fn without_unmounted(&self, place: &Place, entries: Vec<Scanned>) -> anyhow::Result<Vec<Scanned>> {
        let mut mounted = Vec::with_capacity(entries.len());
        for entry in entries {
            if entry.item.is_directory()
                && let path = below(&place.path, &entry.name)
                && self.mounts.is_point(&path)
            {
                match self
                    .ask(&path, Question::Lacks { path: path.clone(), children: List::default() })
                    .await?
                {
                    Some(ScanReply::Lacking { mount_identity, .. }) if mount_identity.is_mount_point => {}
                    Some(_) => {
                        self.fail(&path, format!("{NO_MOUNT_POINT}; {ACCEPT_EMPTY}"));
                        continue;
                    }
                    None => continue,
                }
            }
            mounted.push(entry);
        }
        Ok(mounted)
    }

    /// Names the objects that their bucket lists, but does not give out.
    async fn probe(&self, path: &Bytes, entries: &[Scanned]) -> anyhow::Result<()> {
        let Source::Prefix(_) = self.job.source else { return Ok(()) };
        let names = {
            let mut left = self.probes_left.lock();
            let unknown = entries.iter().filter(|it| it.item.size() > 0 && it.warning.is_none());
            let names = Vec::from_iter(unknown.map(|it| it.name.clone()).take(*left));
            *left -= names.len();
            List(names)
        };
        if !names.is_empty()
            && let Some(ScanReply::Refused(refused)) =
                self.ask(path, Question::Probe { path: path.clone(), names }).await?
        {
            for Skipped { name, reason } in refused.iter() {
                self.warn(&below(path, name), format!("{reason}; until that changes, reading it fails"));
            }
        }
        Ok(())
    }

    /// Gives the names that are to be merged, each with the attributes that it is to have here.
    async fn admit(&self, visit: &Visit, listed: Vec<Scanned>) -> anyhow::Result<Vec<Scanned>> {
        let mut entries = Vec::with_capacity(listed.len());
        for entry in self.without_unmounted(&visit.place, listed).await? {
            let mut item = self.job.dressed(entry.item);
            let confined = confine(&self.imports.groups, &mut item, visit.gate.as_slice()).await?;
            for warning in entry.warning.iter().chain(&confined) {
                self.warn(&below(&visit.place.path, &entry.name), warning);
            }
            entries.push(Scanned { item, ..entry });
        }
        Ok(entries)
    }

    /// Merges the names, and gives the directories among them.
    pub(super) async fn merge_page(
        &self,
        visit: &mut Visit,
        listed: Vec<Scanned>,
    ) -> anyhow::Result<Vec<Ahead>> {
        self.probe(&visit.place.path, &listed).await?;
        let entries = self.admit(visit, listed).await?;
        let (mut left, mut inner, mut has_made_way) = (&entries[..], Vec::new(), false);
        while !left.is_empty() {
            for merged in self.merge_some(&visit.place, left).await? {
                match merged {
                    Some(Merged { outcome: Outcome::Displaces(record), .. }) if !has_made_way => {
                        self.remove_lacking(visit, vec![record]).await?;
                        has_made_way = true;
                        break;
                    }
                    Some(merged) => inner.extend(self.note_merged(visit, &left[0], merged)),
                    None => {}
                }
                left = &left[1..];
                has_made_way = false;
            }
        }
        Ok(inner)
    }

    /// Counts a name that has been committed, and gives it if it is a directory to go on in.
    fn note_merged(&self, visit: &mut Visit, scanned: &Scanned, merged: Merged) -> Option<Ahead> {
        let Merged { outcome, subdirectory, has_left_objects } = merged;
        if has_left_objects {
            self.warn(&below(&visit.place.path, &scanned.name), IS_UNEXPLAINED);
        }
        visit.recorded +=
            u64::from(matches!(outcome, Outcome::Added | Outcome::Updated | Outcome::Unchanged));
        self.count(outcome, (&visit.place, &scanned.name), Some(&scanned.item));
        subdirectory
            .map(|subdirectory| Ahead::Subdirectory { parent_path: visit.place.path.clone(), subdirectory })
    }
}
