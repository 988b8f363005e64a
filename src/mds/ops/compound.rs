//! Runs one COMPOUND (RFC 8881 section 16.2): its operations in order, until one fails.

use bytes::Bytes;

use crate::layout::FileId;
use crate::mds::MetadataServer;
use crate::mds::core::{Core, Patience};
use crate::mds::exports::Place;
use crate::mds::groups::Membership;
use crate::mds::namespace::Caller;
use crate::mds::state::Turn;
use crate::rpc::{Call, Credential, Rejection};
use crate::store::Sequence;
use crate::xdr::nfs4::{Bitmap, ClientId, CompoundArgs, CompoundReply, Opcode, Operation, StateId, Status};
use crate::xdr::{Decoder, Encoder};

/// An accepted RPC reply's header, which a session's limits include.
const RPC_HEADER_BYTES: usize = 24;
/// An opcode and a status.
const RESULT_HEADER_BYTES: usize = 8;
/// A reply this small is kept for a retry even if the client did not ask.
const ALWAYS_CACHED_BYTES_MAX: usize = 256;

/// The current or the saved file handle, with its stateid (RFC 8881 section 16.2.3.1).
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub place: Place<'a>,
    pub stateid: Option<StateId>,
}

/// What SEQUENCE found.
pub enum Standing {
    Outside,
    In(Turn),
    /// The reply is this, as it was the first time.
    Replay(Bytes),
    /// It has run before, and its reply was not kept.
    Forgotten,
}

pub struct Compound<'a> {
    pub server: &'a MetadataServer,
    pub call: &'a Call,
    pub header: CompoundArgs,
    pub input: Decoder,
    pub standing: Standing,
    pub current: Option<Cursor<'a>>,
    pub saved: Option<Cursor<'a>>,
    /// What follows the status of the few failures that have a body.
    pub failure_body: Option<Bytes>,
    /// The operation before has just asked the data servers about this file.
    pub refreshed: Option<FileId>,
    pub follows_layout_commit: bool,
    /// How many operations have been answered.
    pub position: u32,
    /// The caller's groups, once an export has had them looked up.
    membership: Option<Membership>,
    results: Encoder,
    depends_on: Sequence,
}

impl<'a> Compound<'a> {
    pub async fn serve(server: &'a MetadataServer, call: &'a Call) -> Result<Encoder, Rejection> {
        let mut input = call.arguments.clone();
        let mut compound = Self {
            server,
            call,
            header: input.get()?,
            input,
            standing: Standing::Outside,
            current: None,
            saved: None,
            failure_body: None,
            refreshed: None,
            follows_layout_commit: false,
            position: 0,
            membership: None,
            results: Encoder::new(),
            depends_on: Sequence::default(),
        };
        let mut status = if matches!(compound.header.minor_version, 1 | 2) {
            Status::Ok
        } else {
            Status::MinorVersionMismatch
        };
        while status == Status::Ok && compound.position < compound.header.count {
            status = compound.step().await;
            if let Standing::Replay(cached) = &compound.standing {
                let mut reply = Encoder::new();
                reply.raw(cached);
                return Ok(reply);
            }
        }
        Ok(compound.finish(status).await)
    }

    async fn step(&mut self) -> Status {
        let number = self.input.get::<u32>();
        let known = |opcode: &Opcode| {
            self.header.minor_version > 1 || *opcode as u32 <= Opcode::ReclaimComplete as u32
        };
        let opcode = number.ok().and_then(Opcode::from_number).filter(known).unwrap_or(Opcode::Illegal);
        let outcome = match number.map_err(Status::from).and_then(|_| self.check_position(opcode)) {
            Ok(()) => self.dispatch(opcode).await.and_then(|body| self.check_fits(body.len()).map(|()| body)),
            Err(status) => Err(status),
        };
        if matches!(
            opcode,
            Opcode::SetAttr
                | Opcode::Open
                | Opcode::Allocate
                | Opcode::Deallocate
                | Opcode::Clone
                | Opcode::Copy
        ) {
            self.await_recalls().await;
        }
        let status = outcome.as_ref().err().copied().unwrap_or(Status::Ok);
        self.results.put(&opcode).put(&status);
        match (outcome, self.failure_body.take()) {
            (Ok(body), _) => self.results.append(body),
            (Err(_), Some(body)) => self.results.raw(&body),
            (Err(_), None) if opcode == Opcode::SetAttr => drop(self.results.put(&Bitmap::EMPTY)),
            (Err(_), None) => {}
        }
        self.follows_layout_commit = opcode == Opcode::LayoutCommit;
        self.refreshed = self.refreshed.filter(|_| self.follows_layout_commit);
        self.position += 1;
        self.server.metrics.count(opcode, status);
        status
    }

    /// After an operation that may have fenced a file: the next write must not use a layout from before.
    async fn await_recalls(&self) {
        let files = [self.current, self.saved].map(|cursor| cursor.map(|cursor| cursor.place.file));
        let mut patience = Patience::new(self.server);
        let is_pending = |core: &Core| {
            files.iter().flatten().any(|&file| core.state.has_unanswered_recall(file, core.now))
        };
        while is_pending(&self.server.lock()) {
            patience.wait().await;
        }
    }

    /// RFC 8881 section 18.46.3.
    fn check_position(&self, opcode: Opcode) -> Result<(), Status> {
        use Opcode::{BindConnToSession, CreateSession, DestroyClientId, DestroySession, ExchangeId};
        match (opcode, &self.standing) {
            (Opcode::Illegal, _) => Err(Status::OpIllegal),
            (_, Standing::Forgotten) => Err(Status::RetryUncachedRep),
            (Opcode::Sequence, _) if self.position > 0 => Err(Status::SequencePos),
            (BindConnToSession, Standing::In(_)) => Err(Status::NotOnlyOp),
            (Opcode::Sequence, _) | (_, Standing::In(_)) => Ok(()),
            (ExchangeId | CreateSession | DestroySession | BindConnToSession | DestroyClientId, _) => {
                match self.header.count {
                    // Linux would report NFS4ERR_PERM at this stage as an I/O error.
                    1 => self.server.exports.admit(self.call.connection.peer()).map_err(|_| Status::Access),
                    _ => Err(Status::NotOnlyOp),
                }
            }
            _ => Err(Status::OpNotInSession),
        }
    }

    /// Operations that check no permission go on while the user database hangs.
    async fn look_up_groups(&mut self, opcode: Opcode) -> Result<(), Status> {
        use Opcode::{Close, DelegReturn, GetAttr, GetFh, LayoutCommit, LayoutReturn, Unlock};
        let mut cursors = self.current.iter().chain(&self.saved);
        if self.membership.is_none()
            && cursors.any(|cursor| cursor.place.manages_groups())
            && !matches!(opcode, Close | DelegReturn | GetAttr | GetFh | LayoutCommit | LayoutReturn | Unlock)
            && let Credential::Sys(user) = &self.call.credential
        {
            self.membership = Some(self.server.groups.of(user.uid).await?);
        }
        Ok(())
    }

    async fn dispatch(&mut self, opcode: Opcode) -> Result<Encoder, Status> {
        self.look_up_groups(opcode).await?;
        macro_rules! handlers {
            ($($opcode:ident => $handler:ident,)+) => {
                match opcode {
                    $(Opcode::$opcode => {
                        let arguments = self.input.get()?;
                        let encode = result_encoder(&arguments);
                        self.$handler(arguments).await.map(encode)
                    })+
                    Opcode::ReadDir => self.read_dir().await,
                    _ => Err(Status::NotSupp),
                }
            };
        }
        handlers! {
            ExchangeId => exchange_id,
            CreateSession => create_session,
            DestroySession => destroy_session,
            DestroyClientId => destroy_client_id,
            BindConnToSession => bind_connection,
            BackchannelCtl => backchannel_ctl,
            Sequence => sequence,
            ReclaimComplete => reclaim_complete,
            TestStateId => test_stateid,
            FreeStateId => free_stateid,
            PutFh => put_fh,
            PutRootFh => put_root_fh,
            PutPubFh => put_pub_fh,
            GetFh => get_fh,
            SaveFh => save_fh,
            RestoreFh => restore_fh,
            Lookup => lookup,
            LookupParent => lookup_parent,
            SecInfo => sec_info,
            SecInfoNoName => sec_info_no_name,
            Access => access,
            GetAttr => get_attr,
            Verify => verify,
            NVerify => n_verify,
            SetAttr => set_attr,
            GetXattr => get_xattr,
            SetXattr => set_xattr,
            ListXattrs => list_xattrs,
            RemoveXattr => remove_xattr,
            Create => create,
            Link => link,
            Remove => remove,
            Rename => rename,
            ReadLink => read_link,
            Open => open,
            OpenDowngrade => open_downgrade,
            Close => close,
            DelegReturn => deleg_return,
            Lock => lock,
            LockTest => lock_test,
            Unlock => unlock,
            Read => read,
            Write => write,
            Commit => commit,
            ReadPlus => read_plus,
            Seek => seek,
            Allocate => allocate,
            Deallocate => deallocate,
            Clone => clone_range,
            Copy => copy,
            LayoutGet => layout_get,
            GetDeviceInfo => get_device_info,
            LayoutCommit => layout_commit,
            LayoutReturn => layout_return,
            LayoutError => layout_error,
            LayoutStats => layout_stats,
        }
    }

    async fn finish(self, status: Status) -> Encoder {
        self.server.commits.durable(self.depends_on).await;
        let mut reply = Encoder::of(&CompoundReply { status, tag: self.header.tag, count: self.position });
        reply.append(self.results);
        if let Standing::In(turn) = &self.standing {
            let asked =
                turn.arguments.cache_this && reply.len() <= turn.limits.cached_response_bytes_max as usize;
            let cached = (asked || reply.len() <= ALWAYS_CACHED_BYTES_MAX).then(|| reply.copy_to_bytes());
            let core = &mut *self.server.lock();
            core.state.finish_turn(turn, cached, core.now);
        }
        reply
    }

    /// The reply's length if the next result had a body of `bytes`.
    pub fn reply_bytes_with(&self, bytes: usize) -> usize {
        let header = RPC_HEADER_BYTES + 12 + self.header.tag.len().next_multiple_of(4);
        // One more result must still fit, to say that it does not.
        let reserve = if self.position + 1 < self.header.count { RESULT_HEADER_BYTES } else { 0 };
        header + self.results.len() + RESULT_HEADER_BYTES + bytes + reserve
    }

    pub fn check_fits(&self, bytes: usize) -> Result<(), Status> {
        self.turn().map_or(Ok(()), |turn| turn.check_fits(self.reply_bytes_with(bytes)))
    }

    /// The largest body that the next result may have.
    pub fn room(&self) -> Result<usize, Status> {
        Ok((self.turn()?.limits.response_bytes_max as usize).saturating_sub(self.reply_bytes_with(0)))
    }

    pub fn turn(&self) -> Result<&Turn, Status> {
        match &self.standing {
            Standing::In(turn) => Ok(turn),
            _ => Err(Status::OpNotInSession),
        }
    }

    pub fn client(&self) -> Result<ClientId, Status> {
        self.turn().map(|turn| turn.client)
    }

    pub fn place(&self) -> Result<Place<'a>, Status> {
        self.current.map(|cursor| cursor.place).ok_or(Status::NoFileHandle)
    }

    pub fn saved_place(&self) -> Result<Place<'a>, Status> {
        self.saved.map(|cursor| cursor.place).ok_or(Status::NoFileHandle)
    }

    pub fn caller(&self, place: Place) -> Caller {
        place.caller(&self.call.credential, self.membership.as_ref().and_then(Option::as_deref))
    }

    pub fn move_to(&mut self, place: Place<'a>) {
        self.current = Some(Cursor { place, stateid: None });
    }

    /// Makes `stateid` the current one, and hands it back.
    pub fn adopt(&mut self, stateid: StateId) -> StateId {
        self.current.iter_mut().for_each(|cursor| cursor.stateid = Some(stateid));
        stateid
    }

    /// Puts the current stateid in the place of its special value, at whatever seqid it has by now
    /// (RFC 8881 section 8.2.3).
    pub fn resolve(&self, stateid: StateId) -> Result<StateId, Status> {
        let exact = self.resolve_exactly(stateid)?;
        Ok(if stateid == StateId::CURRENT { StateId { seqid: 0, ..exact } } else { exact })
    }

    /// For CLOSE and OPEN_DOWNGRADE, which must not undo an OPEN that has run in between.
    pub fn resolve_exactly(&self, stateid: StateId) -> Result<StateId, Status> {
        let current = self.current.and_then(|cursor| cursor.stateid);
        match stateid {
            StateId::CURRENT => {
                current.filter(|&current| current != StateId::INVALID).ok_or(Status::BadStateId)
            }
            given => Ok(given),
        }
    }

    /// Runs a transaction, again if it has to wait. The reply will wait for its commit.
    pub async fn run<T>(&mut self, body: impl FnMut(&mut Core) -> Result<T, Status>) -> Result<T, Status> {
        let (outcome, depends_on) = self.server.persist(body).await;
        self.depends_on = self.depends_on.max(depends_on);
        outcome
    }
}

/// Ties a handler's result type to its arguments' operation.
fn result_encoder<A: Operation>(_: &A) -> impl Fn(A::Ok) -> Encoder + use<A> {
    // An empty result needs no buffer.
    |result| if size_of::<A::Ok>() == 0 { Encoder::default() } else { Encoder::of(&result) }
}
