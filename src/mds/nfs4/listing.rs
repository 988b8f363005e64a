//! READDIR (RFC 8881 section 18.23).

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::Permission;
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs4::{Attribute, Bitmap, DirectoryItem, ReadDirArgs, ReadDirOk, Status, Verifier};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::compound::Compound;
use super::get_attributes::{FROM_DATA_SERVERS, Subject, Usage, readable};
use crate::exports::Resolved;
use crate::namespace::listing;
use crate::schema::{Cookie, Entry, INODES, Inode};

const REPLY_BYTES_MAX: usize = 1 << 20;
/// How many entries one transaction reads, which bounds how long it holds up a change of the directory.
const ENTRIES_PER_PAGE: usize = 128;
/// The end of the list, and whether that is the directory's.
const END_BYTES: usize = 8;
const USUAL_ENTRY_BYTES: usize = 256;
/// After this, files on a silent data server are listed without their sizes, so that `ls` still works.
const REFRESH_TIME_MAX: Duration = Duration::from_secs(1);
/// What readdir(3) itself shows. Linux looks up an entry that comes with no more.
const BARE: Bitmap =
    Bitmap::of(&[Attribute::Type, Attribute::ReadDirError, Attribute::FileId, Attribute::MountedOnFileId]);
/// What an entry comes with whose inode cannot be read (RFC 8881 section 5.8.1.12). Linux lists it, and `stat` fails.
const OF_DAMAGED: Bitmap =
    Bitmap::of(&[Attribute::ReadDirError, Attribute::FileId, Attribute::MountedOnFileId]);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Freshness {
    Current,
    /// The data servers may know more.
    Unasked,
    /// Another client may. A GETATTR asks it.
    Delegated,
}

struct Row<'a> {
    entry: Entry,
    resolved: Resolved<'a>,
    /// `None` if its record is damaged or missing.
    inode: Option<Arc<Inode>>,
    /// Whether the entry's size and times can be vouched for.
    freshness: Freshness,
}

struct Page<'a> {
    rows: Vec<Row<'a>>,
    /// Where the next page starts, if there is one.
    next: Option<Cookie>,
    searchable: bool,
    usage: Usage,
}

fn put_damaged(out: &mut Encoder, entry: &Entry, mask: Bitmap) {
    let mask = mask.intersection(OF_DAMAGED);
    out.put(&mask).nest(|out| {
        for attribute in mask.attributes() {
            match attribute {
                Attribute::ReadDirError => out.put(&Status::Io),
                _ => out.put(&entry.file),
            };
        }
    });
}

impl<'a> Compound<'a> {
    async fn page(&mut self, after: Cookie, limit: usize, mask: Bitmap) -> Result<Page<'a>, Status> {
        let directory = self.resolved()?;
        let (caller, exports, peer) = (self.caller(directory), self.exports, self.call.connection.peer());
        let client = self.client()?.id;
        let needs_current = !mask.intersection(FROM_DATA_SERVERS).is_empty();
        self.run(|tx| {
            let inode = tx.inode(directory.file)?;
            if after.0 > inode.directory()?.last_cookie {
                return Err(Status::BadCookie);
            }
            caller.check(&inode, Permission::READ)?;
            let entries = tx.scan(&listing(directory.file, after), limit)?;
            tx.preload(entries.iter().map(|entry| INODES.at(entry.file)))?;
            let next = entries.get(limit - 1).map(|last| last.cookie);
            let (mut rows, usage) = (Vec::with_capacity(entries.len()), Usage::of(tx, directory.file, mask)?);
            for entry in entries {
                let resolved = match exports.child(tx, peer, directory, &entry.name, entry.file) {
                    // Also hidden: an export that this client may not enter from its port.
                    Err(Status::Perm) => None,
                    resolved => resolved?,
                };
                let Some(resolved) = resolved else { continue };
                let inode = tx.inode(entry.file).ok();
                let freshness = match &inode {
                    None if !mask.contains(Attribute::ReadDirError) => return Err(Status::Io),
                    Some(inode)
                        if needs_current
                            && tx.file_state(inode.id)?.is_write_delegated_to_another(client) =>
                    {
                        Freshness::Delegated
                    }
                    Some(inode) if needs_current && !tx.is_current(inode)? => Freshness::Unasked,
                    _ => Freshness::Current,
                };
                rows.push(Row { freshness, entry, resolved, inode });
            }
            Ok(Page { rows, next, usage, searchable: caller.check(&inode, Permission::EXECUTE).is_ok() })
        })
        .await
    }

    async fn refresh_rows(&mut self, rows: &mut [Row<'a>], deadline: Instant) -> Result<(), Status> {
        let server = self.server;
        let refresh = async |row: &Row| {
            row.freshness == Freshness::Unasked
                && timeout_at(deadline, server.io.refresh(row.entry.file)).await == Ok(Ok(()))
        };
        let refreshed = join_all(rows.iter().map(refresh).collect::<Vec<_>>()).await;
        for (row, _) in rows.iter_mut().zip(refreshed).filter(|(_, is_refreshed)| *is_refreshed) {
            if let Some(inode) = self.run(|tx| Ok(tx.find_inode(row.entry.file)?)).await? {
                row.inode = Some(inode);
                row.freshness = Freshness::Current;
            }
        }
        Ok(())
    }

    pub async fn read_dir(&mut self) -> Result<(), Status> {
        let arguments: ReadDirArgs = self.input.get()?;
        self.resolved()?;
        let (minor_version, deadline) = (self.header.minor_version, Instant::now() + REFRESH_TIME_MAX);
        let mask = readable(arguments.attributes, minor_version)?;
        if matches!(arguments.cookie, 1 | 2) {
            return Err(Status::BadCookie);
        }
        let bytes_max = (arguments.reply_bytes_max as usize).min(REPLY_BYTES_MAX).min(self.room()?);
        self.call.reserve_reply(bytes_max).await;
        let start = self.reply.len();
        // Cookies never go stale, so there is nothing to verify.
        self.reply.put(&ReadDirOk { verifier: Verifier::default() });
        let (entries_start, entries_end_max) =
            (self.reply.len(), (start + bytes_max).saturating_sub(END_BYTES));
        let (mut next, mut limit, mut count) = (Some(Cookie(arguments.cookie)), ENTRIES_PER_PAGE, 0);
        'pages: while let Some(after) = next {
            let mut page = self.page(after, limit, mask).await?;
            if page.searchable && page.rows.iter().any(|row| row.freshness == Freshness::Unasked) {
                Box::pin(self.refresh_rows(&mut page.rows, deadline)).await?;
            }
            self.reply.reserve(bytes_max.min(page.rows.len() * USUAL_ENTRY_BYTES));
            for Row { entry, resolved, inode, freshness } in &page.rows {
                let is_whole = *freshness == Freshness::Current && page.searchable;
                let mask = if is_whole { mask } else { mask.intersection(BARE) };
                let follows = self.reply.put(&true).last_word();
                self.reply.put(&entry.cookie).opaque(&entry.name);
                match inode {
                    Some(inode) => {
                        let subject = Subject { resolved: *resolved, inode, usage: page.usage };
                        self.server.put_attributes(&mut self.reply, &subject, mask, minor_version);
                    }
                    None => put_damaged(&mut self.reply, entry, mask),
                }
                if self.reply.len() > entries_end_max {
                    self.reply.cut_at(follows);
                    break 'pages;
                }
                count += 1;
            }
            next = page.next;
            self.call.give_way().await;
            // No more are read than are likely to fit.
            let (used, room) =
                (self.reply.len() - entries_start, entries_end_max.saturating_sub(self.reply.len()));
            limit =
                (room * count).checked_div(used).map_or(limit, |fitting| ENTRIES_PER_PAGE.min(fitting + 1));
        }
        if self.reply.len() > entries_end_max || next.is_some() && count == 0 {
            let is_ours = bytes_max < arguments.reply_bytes_max as usize;
            return Err(if is_ours { Status::RepTooBig } else { Status::TooSmall });
        }
        self.reply.put(&DirectoryItem::End { eof: next.is_none() });
        Ok(())
    }
}
