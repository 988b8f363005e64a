//! READDIR (RFC 8881 section 18.23).

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::compound::Compound;
use super::get_attributes::{FROM_DATA_SERVERS, Usage, readable};
use crate::mds::error::FsError;
use crate::mds::exports::Place;
use crate::mds::namespace::{Cookie, Entry, Inode, Permission};
use crate::xdr::Encoder;
use crate::xdr::nfs4::{
    Attribute, Bitmap, DirectoryEntry, DirectoryItem, ReadDirArgs, ReadDirOk, Status, Verifier,
};

const REPLY_BYTES_MAX: usize = 1 << 20;
/// Bounds how long one listing holds the lock.
const ENTRIES_PER_TURN: usize = 128;
/// The end of the list, and whether that is the folder's.
const END_BYTES: usize = 8;
/// After this, files on a silent data server are listed without their sizes, so that `ls` still works.
const REFRESH_TIME_MAX: Duration = Duration::from_secs(1);
/// What readdir(3) itself shows. Linux looks up an entry that comes with no more.
const BARE: Bitmap =
    Bitmap::of(&[Attribute::Type, Attribute::ReadDirError, Attribute::FileId, Attribute::MountedOnFileId]);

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
    place: Place<'a>,
    inode: Inode,
    /// Its size and times can be vouched for.
    freshness: Freshness,
}

struct Page<'a> {
    rows: Vec<Row<'a>>,
    /// Where the next page starts, if there is one.
    next: Option<Cookie>,
    usage: Usage,
    searchable: bool,
}

impl<'a> Compound<'a> {
    async fn page(&mut self, after: Cookie, mask: Bitmap) -> Result<Page<'a>, Status> {
        let folder = self.place()?;
        let (caller, exports, peer) =
            (self.caller(folder), &self.server.exports, self.call.connection.peer());
        let client = self.client()?;
        let needs_current = !mask.intersection(FROM_DATA_SERVERS).is_empty();
        self.run(|core| {
            let inode = core.tables.inode(folder.file)?;
            if after.0 > inode.folder()?.last_cookie {
                return Err(Status::BadCookie);
            }
            caller.check(&inode, Permission::READ)?;
            let entries = core.tables.list(folder.file, after, ENTRIES_PER_TURN)?;
            let next = entries.get(ENTRIES_PER_TURN - 1).map(|last| last.cookie);
            let mut rows = Vec::with_capacity(entries.len());
            for entry in entries {
                // Also hidden: an export that this client may not enter from its port.
                if let Ok(Some(place)) =
                    exports.child(&mut core.tables, peer, folder, &entry.name, entry.file)
                {
                    let inode = core.tables.inode(entry.file)?;
                    let freshness = match needs_current {
                        true if core.state.is_write_delegated_to_another(client, inode.id) => {
                            Freshness::Delegated
                        }
                        true if !core.is_current(&inode) => Freshness::Unasked,
                        _ => Freshness::Current,
                    };
                    rows.push(Row { freshness, entry, place, inode });
                }
            }
            Ok(Page {
                rows,
                next,
                usage: core.usage(mask)?,
                searchable: caller.check(&inode, Permission::EXECUTE).is_ok(),
            })
        })
        .await
    }

    async fn refresh_rows(&mut self, rows: &mut [Row<'a>], deadline: Instant) -> Result<(), Status> {
        let server = self.server;
        let refresh = async |row: &Row| {
            row.freshness == Freshness::Unasked
                && timeout_at(deadline, server.refresh(row.inode.id)).await == Ok(Ok(()))
        };
        let refreshed = join_all(rows.iter().map(refresh).collect::<Vec<_>>()).await;
        self.run(|core| {
            for (row, _) in rows.iter_mut().zip(&refreshed).filter(|(_, refreshed)| **refreshed) {
                match core.tables.inode(row.inode.id) {
                    Err(FsError::Stale) => {}
                    inode => (row.inode, row.freshness) = (inode?, Freshness::Current),
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn read_dir(&mut self) -> Result<Encoder, Status> {
        let arguments: ReadDirArgs = self.input.get()?;
        self.place()?;
        let (minor_version, deadline) = (self.header.minor_version, Instant::now() + REFRESH_TIME_MAX);
        let mask = readable(arguments.attributes, minor_version)?;
        if matches!(arguments.cookie, 1 | 2) {
            return Err(Status::BadCookie);
        }
        let bytes_max = (arguments.reply_bytes_max as usize).min(REPLY_BYTES_MAX).min(self.room()?);
        self.call.reserve_reply(bytes_max).await;
        // Cookies never go stale, so there is nothing to verify.
        let mut out = Encoder::of(&ReadDirOk { verifier: Verifier::default() });
        let (empty_bytes, mut next) = (out.len(), Some(Cookie(arguments.cookie)));
        'pages: while let Some(after) = next {
            let mut page = self.page(after, mask).await?;
            if page.searchable && page.rows.iter().any(|row| row.freshness == Freshness::Unasked) {
                Box::pin(self.refresh_rows(&mut page.rows, deadline)).await?;
            }
            for Row { entry, place, inode, freshness } in page.rows {
                let mask = if freshness == Freshness::Current && page.searchable {
                    mask
                } else {
                    mask.intersection(BARE)
                };
                let attributes = self.server.attributes(place, &inode, page.usage, mask, minor_version);
                let entry = DirectoryEntry { cookie: entry.cookie.0, name: entry.name, attributes };
                let item = Encoder::of(&DirectoryItem::Entry(entry));
                if out.len() + item.len() + END_BYTES > bytes_max {
                    break 'pages;
                }
                out.append(item);
            }
            next = page.next;
        }
        if out.len() + END_BYTES > bytes_max || next.is_some() && out.len() == empty_bytes {
            return Err(if bytes_max < arguments.reply_bytes_max as usize {
                Status::RepTooBig
            } else {
                Status::TooSmall
            });
        }
        out.put(&DirectoryItem::End { eof: next.is_none() });
        Ok(out)
    }
}
