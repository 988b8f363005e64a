//! An open file. Its I/O goes to data servers where a layout allows, and else to the server itself.
//!
//! Reads and writes share `gate`. Committing and returning the layout take it alone, so they see no
//! I/O in flight. Nobody pauses for a recall while holding it, as the recall needs it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Opaque, nfs3};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::RwLock;

use super::attributes::{CONSISTENCY, STAT, mode};
use super::compound::Results;
use super::layout::{self, Held, PAGE_BYTES, Segment, Unstable};
use super::namespace::component;
use super::session::RetryBudget;
use super::{Client, Compound, Error, Stat};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    /// Read, past any cache on this machine.
    ReadDirect,
    /// Create the file, and write to it.
    Write,
    /// Create the file, and do not sync it.
    Create,
}

/// An open file. All have one open-owner, so a client must not open a file that it has open.
pub struct File<'a> {
    client: &'a Client,
    handle: FileHandle,
    /// The stateid for I/O: the open's, or that of the delegation which stands in for it.
    stateid: StateId,
    is_open: bool,
    delegation: Option<StateId>,
    io_mode: IoMode,
    /// The attributes as of the open.
    pub stat: Stat,
    layout: Arc<Mutex<Held>>,
    gate: RwLock<()>,
    /// A lock that keeps parallel I/O from asking for the same segment.
    fetching: tokio::sync::Mutex<()>,
    /// The verifier for writes through the server.
    unstable: Unstable,
}

impl Client {
    pub async fn open(&self, directory: &FileHandle, name: &str, intent: Intent) -> Result<File<'_>, Error> {
        let (access, io_mode, create) = match intent {
            Intent::Read | Intent::ReadDirect => (ShareAccess::READ, IoMode::Read, None),
            _ => (ShareAccess::WRITE, IoMode::ReadWrite, Some(CreateHow::Unchecked(mode(0o644)))),
        };
        let rights = AccessFlags::READ | AccessFlags::MODIFY | AccessFlags::EXTEND | AccessFlags::EXECUTE;
        let open = OpenArgs {
            seqid: 0,
            access: access
                | if intent == Intent::ReadDirect { ShareAccess::WANT_NO_DELEG } else { self.open_wants },
            deny: ShareDeny::empty(),
            owner: StateOwner { client: self.session.client, owner: Opaque("open".into()) },
            create,
            claim: Claim::Null(component(name)),
        };
        let mut compound = Compound::at(directory)
            .then(open)
            .then(GetFhArgs)
            .then(AccessArgs(rights))
            .then(GetAttrArgs(STAT));
        if self.use_layouts {
            compound = compound.then(layout::get_arguments(io_mode, 0, LENGTH_ALL, StateId::CURRENT));
        }

        let mut results = self.session.call_at(&compound.cached()).await?;
        let OpenOk { stateid, flags, delegation, .. } = results.take::<OpenArgs>()?;
        let (is_open, delegation) = (!flags.contains(OpenFlags::NO_OPEN_STATEID), delegation.stateid());
        let handle = results.take::<GetFhArgs>()?.0;
        results.take::<AccessArgs>()?;
        let file = File {
            client: self,
            handle,
            stateid: delegation.filter(|_| !is_open).unwrap_or(stateid),
            is_open,
            delegation,
            io_mode,
            stat: Stat::decode(results.take::<GetAttrArgs>()?.0)?,
            layout: Arc::new(Mutex::new(Held { unavailable: !self.use_layouts, ..Held::default() })),
            gate: RwLock::default(),
            fetching: Default::default(),
            unstable: Unstable::default(),
        };
        if self.use_layouts {
            self.callbacks.layouts.lock().insert(file.handle.clone(), file.layout.clone());
            if let Err(error) = file.accept_layout(results, 0).await {
                // The first error is the one worth telling.
                file.close().await.ok();
                return Err(error);
            }
        }
        Ok(file)
    }
}

impl File<'_> {
    /// Sends one READ, which may be short. No bytes mean the end of the file.
    pub async fn read(&self, offset: u64, count: u32) -> Result<Bytes, Error> {
        self.route(offset, async |segment| {
            let Some(segment) = segment else {
                let count = count.min(self.client.volume.read_bytes_max);
                return Ok(self.call(ReadArgs { stateid: self.stateid, offset, count }).await?.data);
            };
            let data = segment.read(offset, count).await?;
            self.client.direct_bytes.fetch_add(data.len() as u64, Ordering::Relaxed);
            Ok(data)
        })
        .await
    }

    /// Writes all of `data`. It is durable after [`Self::sync`].
    pub async fn write(&self, mut offset: u64, mut data: Bytes, stable: Stability) -> Result<(), Error> {
        while !data.is_empty() {
            let reply =
                self.route(offset, async |segment| self.write_some(segment, offset, &data, stable).await);
            let WriteOk { count, committed, .. } = reply.await?;
            if count == 0 {
                return Err(Error::Protocol("a WRITE could not be stored; the tier or a quota may be full"));
            } else if count as usize > data.len() || committed < stable {
                return Err(Error::Protocol("a WRITE's reply has an impossible count or stability"));
            }
            offset += u64::from(count);
            data = data.slice(count as usize..);
        }
        Ok(())
    }

    async fn write_some(
        &self,
        segment: Option<&Segment>,
        offset: u64,
        data: &Bytes,
        stable: Stability,
    ) -> Result<WriteOk, Error> {
        let Some(segment) = segment else {
            let data = data.slice(..data.len().min(self.client.volume.write_bytes_max as usize));
            let reply = self.call(WriteArgs { stateid: self.stateid, offset, stable, data }).await?;
            self.unstable.written(reply.committed, reply.verifier)?;
            return Ok(reply);
        };
        let reply = segment.write(offset, data, stable).await?;
        self.client.direct_bytes.fetch_add(reply.count.into(), Ordering::Relaxed);
        let mut held = self.layout.lock();
        held.last_written = held.last_written.max((offset + u64::from(reply.count)).checked_sub(1));
        Ok(reply)
    }

    /// Makes the writes durable, as fsync(2) does.
    pub async fn sync(&self) -> Result<(), Error> {
        let _alone = self.gate.write().await;
        if self.unstable.is_pending() {
            self.unstable.committed(self.call(CommitArgs { offset: 0, count: 0 }).await?.0)?;
        }
        self.commit_layout().await
    }

    pub async fn close(self) -> Result<(), Error> {
        let synced = self.sync().await;
        // From here on a recall finds nothing, so none can be accepted and then left unanswered.
        self.client.callbacks.layouts.lock().remove(&self.handle);
        let held = std::mem::take(&mut *self.layout.lock());
        let mut returning = None;
        if held.return_on_close || held.withdrawn {
            returning = held.return_arguments();
        } else if held.stateid.is_some() {
            self.client.forgot_layouts.store(true, Ordering::Relaxed);
        }
        let close = CloseArgs { seqid: 0, stateid: self.stateid };
        let Some(delegation) = self.delegation else {
            return synced.and(self.give_back(returning, close).await);
        };
        // Once it has 5,000 delegations, as it soon does with a real data set, Linux returns one with every close.
        let closed = if self.is_open { self.give_back(None, close).await } else { Ok(()) };
        synced.and(closed).and(self.give_back(returning, DelegReturnArgs(delegation)).await)
    }

    /// Sends a CLOSE or a DELEGRETURN, after the return of the layout and a last look at the attributes.
    async fn give_back<O: Operation + Clone>(
        &self,
        returning: Option<LayoutReturnArgs>,
        last: O,
    ) -> Result<(), Error> {
        let send = async |returning: Option<LayoutReturnArgs>| {
            let returns = returning.is_some();
            let compound = returning.into_iter().fold(Compound::at(&self.handle), Compound::then);
            let compound = compound.then(GetAttrArgs(CONSISTENCY)).then(last.clone());
            let mut results = self.client.session.call_at(&compound.cached()).await?;
            if returns {
                results.take::<LayoutReturnArgs>()?;
            }
            results.take::<GetAttrArgs>()?;
            results.take::<O>().map(drop)
        };
        match send(returning).await {
            Err(error) if is_layout_gone(&error) => send(None).await,
            sent => sent,
        }
    }

    async fn call<O: Operation>(&self, arguments: O) -> Result<O::Ok, Error> {
        self.client.session.call_at(&Compound::at(&self.handle).then(arguments)).await?.take::<O>()
    }

    /// Runs `io` with the segment that holds `offset`, or with none if the server must carry the data.
    async fn route<T>(
        &self,
        offset: u64,
        io: impl AsyncFn(Option<&Segment>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        use nfs3::Status::{Access, BadHandle, Stale};
        let mut retries = RetryBudget::default();
        loop {
            if self.layout.lock().withdrawn {
                Box::pin(self.return_withdrawn_layout()).await?;
            }
            let shared = self.gate.read().await;
            let segment = self.segment(offset).await?;
            let error = if segment.is_none() && !self.layout.lock().unavailable {
                Error::Protocol("the server keeps putting off a layout")
            } else {
                match io(segment.as_deref()).await {
                    // A fence (RFC 8435 section 2.2): a new layout will do.
                    Err(error @ Error::DataServer { status: Access | BadHandle | Stale, .. }) => {
                        self.layout.lock().withdrawn = true;
                        error
                    }
                    outcome => return outcome,
                }
            };
            drop(shared);
            if !retries.pause().await {
                return Err(error);
            }
        }
    }

    async fn segment(&self, offset: u64) -> Result<Option<Arc<Segment>>, Error> {
        {
            let held = self.layout.lock();
            let found = held.find(offset);
            if found.is_some() || held.unavailable {
                return Ok(found);
            }
        }
        Box::pin(self.fetch_segment(offset)).await
    }

    async fn fetch_segment(&self, offset: u64) -> Result<Option<Arc<Segment>>, Error> {
        let _fetching = self.fetching.lock().await;
        let stateid = {
            let held = self.layout.lock();
            let found = held.find(offset);
            if found.is_some() || held.unavailable || held.withdrawn {
                return Ok(found);
            }
            held.stateid.unwrap_or(self.stateid)
        };
        let page = layout::get_arguments(self.io_mode, offset - offset % PAGE_BYTES, PAGE_BYTES, stateid);
        let results = self.client.session.call_at(&Compound::at(&self.handle).then(page)).await?;
        self.accept_layout(results, offset).await?;
        Ok(self.layout.lock().find(offset))
    }

    /// Takes LAYOUTGET's result. An answer of "later" or "never" is no error.
    async fn accept_layout(&self, mut results: Results, offset: u64) -> Result<(), Error> {
        let reply = match results.take::<LayoutGetArgs>() {
            Ok(reply) => reply,
            Err(error) => {
                let mut held = self.layout.lock();
                match error.status() {
                    Some(Status::LayoutTryLater | Status::RecallConflict | Status::ReturnConflict) => {}
                    // The second is the answer near a full tier or quota.
                    Some(Status::LayoutUnavailable | Status::BadLayout) => held.unavailable = true,
                    _ if is_layout_gone(&error) && held.stateid.is_some() => held.withdrawn = true,
                    _ => return Err(error),
                }
                return Ok(());
            }
        };
        self.layout.lock().advance(reply.stateid);
        self.layout.lock().return_on_close |= reply.return_on_close;
        let segment = Segment::granted(self.client, self.io_mode, &reply).await?;
        if !segment.contains(offset) {
            return Err(Error::Protocol("a layout does not hold the offset that was asked for"));
        }
        self.layout.lock().segments.push(Arc::new(segment));
        Ok(())
    }

    /// Commits the writes under the layout, and sends LAYOUTCOMMIT if the server wants it. The caller holds `gate` alone.
    async fn commit_layout(&self) -> Result<(), Error> {
        let (segments, stateid, last) = {
            let mut held = self.layout.lock();
            let (Some(stateid), Some(last)) = (held.stateid, held.last_written.take()) else { return Ok(()) };
            (held.segments.clone(), stateid, last)
        };
        join_all(segments.iter().map(|segment| segment.commit()))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        if !segments.iter().any(|segment| segment.wants_layout_commit) {
            return Ok(());
        }
        let commit = LayoutCommitArgs {
            offset: 0,
            length: last + 1,
            reclaim: false,
            stateid,
            last_write_offset: Some(last),
            time_modify: None,
            update: LayoutBody { layout_type: LayoutType::FLEX_FILES, body: Bytes::new() },
        };
        let compound = Compound::at(&self.handle).then(commit).then(GetAttrArgs(CONSISTENCY)).cached();
        let mut results = self.client.session.call_at(&compound).await?;
        results.take::<LayoutCommitArgs>()?;
        results.take::<GetAttrArgs>().map(drop)
    }

    async fn return_withdrawn_layout(&self) -> Result<(), Error> {
        let _alone = self.gate.write().await;
        if !self.layout.lock().withdrawn {
            return Ok(());
        }
        self.commit_layout().await?;
        let Some(returning) = std::mem::take(&mut *self.layout.lock()).return_arguments() else {
            return Ok(());
        };
        match self.call(returning).await {
            Err(error) if !is_layout_gone(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Whether a recall or a revocation has overtaken the layout's stateid.
fn is_layout_gone(error: &Error) -> bool {
    matches!(
        error,
        Error::Status {
            opcode: Opcode::LayoutGet | Opcode::LayoutReturn,
            status: Status::BadStateId | Status::OldStateId | Status::NoMatchingLayout,
        }
    )
}
