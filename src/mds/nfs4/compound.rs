//! Runs one COMPOUND (RFC 8881 section 16.2): its operations in order, until one fails.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::usage::UsageSample;
use fanfs_layout::FileId;
use fanfs_rpc::{Call, Credential, Rejection};
use fanfs_store::{Sequence, SequenceCell};
use fanfs_xdr::nfs4::{Bitmap, CompoundArgs, Opcode, Operation, StateId, Status, VERSION};
use fanfs_xdr::{Decoder, Encoder, Word, Xdr};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Nfs4Server;
use super::refusals::Refusal;
use super::sighting::Sighting;
use crate::exports::{Exports, Resolved};
use crate::fs::{Inquiry, Tx};
use crate::groups::Membership;
use crate::namespace::Caller;
use crate::state::{Client, FileRef, FileState, SlotUse};
use crate::txn::Retry;

/// An accepted RPC reply's header, which a session's limits include.
const RPC_HEADER_BYTES: usize = 24;
/// An opcode and a status.
const RESULT_HEADER_BYTES: usize = 8;
/// A reply this small is kept for a retry even if the client did not ask.
const ALWAYS_CACHED_BYTES_MAX: usize = 256;
/// Enough for an OPEN with its attributes and a layout.
const USUAL_REPLY_BYTES: usize = 768;
/// How long a call waits for a file in doubt before its client is told to try again.
const DOUBT_HOLD_TIME_MAX: Duration = Duration::from_secs(50);
/// Calls that wait for a file in doubt take at most one part in this many of a session's slots, which the client's own
/// write-back needs too.
const DOUBT_SLOT_SHARE: u32 = 4;

/// The current or the saved file handle, with its stateid (RFC 8881 section 16.2.3.1).
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub resolved: Resolved<'a>,
    pub stateid: Option<StateId>,
}

/// What SEQUENCE found.
pub enum SequenceState {
    Outside,
    In(SlotUse),
    /// The reply is this, as it was the first time.
    Replay(Bytes),
    /// The call has run before, and its reply was not kept.
    Forgotten,
}

/// The operation that is being answered.
#[derive(Clone, Copy)]
struct Step {
    opcode: Opcode,
    status_word: Word,
}

pub struct Compound<'a> {
    pub server: &'a Nfs4Server,
    pub exports: &'a Exports,
    pub call: &'a Call,
    pub header: CompoundArgs,
    pub input: Decoder,
    pub sequence_state: SequenceState,
    pub current: Option<Cursor<'a>>,
    pub saved: Option<Cursor<'a>>,
    pub sighting: Option<Sighting>,
    /// What follows the status of the few failures that have a body.
    pub failure_body: Option<Bytes>,
    /// The operation before has just asked the data servers about this file.
    pub refreshed: Option<FileId>,
    pub follows_layout_commit: bool,
    /// Whether an operation has gone through [`Self::run_once`].
    pub has_run_once: AtomicBool,
    /// How many operations have been answered.
    pub position: u32,
    /// The caller's groups, once an export has had them looked up.
    membership: Option<Membership>,
    /// The reply so far. Handlers that write their own results add to it.
    pub reply: Encoder,
    /// Where the result that is being written begins.
    result_start: usize,
    depends_on: SequenceCell,
    pub usage_sample: UsageSample,
}

impl<'a> Compound<'a> {
    pub async fn serve(
        server: &'a Nfs4Server,
        exports: &'a Exports,
        call: &'a Call,
    ) -> Result<Encoder, Rejection> {
        let mut input = call.arguments.clone();
        let (header, mut reply): (CompoundArgs, _) =
            (input.get()?, Encoder::with_capacity(USUAL_REPLY_BYTES));
        let status_word = reply.blank_word();
        let count_word = reply.put(&header.tag).blank_word();
        let mut compound = Self {
            server,
            exports,
            call,
            header,
            input,
            sequence_state: SequenceState::Outside,
            current: None,
            saved: None,
            sighting: None,
            failure_body: None,
            refreshed: None,
            follows_layout_commit: false,
            has_run_once: AtomicBool::new(false),
            position: 0,
            membership: None,
            result_start: reply.len(),
            reply,
            depends_on: SequenceCell::default(),
            usage_sample: server.activity.recorder().open(call.connection.peer(), None),
        };
        let status = if matches!(compound.header.minor_version, 1 | 2) {
            compound.run_operations().await
        } else {
            compound.log_refusal(Refusal::Version(VERSION, Some(compound.header.minor_version)));
            Status::MinorVersionMismatch
        };
        if let SequenceState::Replay(cached) = &compound.sequence_state {
            let mut reply = Encoder::new();
            reply.raw(cached);
            return Ok(reply);
        }
        compound.reply.fill(status_word, status as u32);
        compound.reply.fill(count_word, compound.position);
        server.fs.db().commits().durable(compound.depends_on.get()).await;
        compound.free_slot();
        compound.usage_sample.attribute(compound.uid(), compound.current.map(|cursor| cursor.resolved.file));
        Ok(compound.reply)
    }

    /// Reads the next opcode and begins its result. Gives whether the operation may run too.
    fn begin_step(&mut self) -> (Step, Result<(), Status>) {
        let number = self.input.get::<u32>();
        let known = |opcode: &Opcode| {
            self.header.minor_version > 1 || *opcode as u32 <= Opcode::ReclaimComplete as u32
        };
        let opcode = number.ok().and_then(Opcode::from_number).filter(known).unwrap_or(Opcode::Illegal);
        self.sighting.take_if(|_| !Sighting::holds_for(opcode));
        self.result_start = self.reply.len();
        let status_word = self.reply.put(&opcode).blank_word();
        (Step { opcode, status_word }, number.map_err(Status::from).and_then(|_| self.check_position(opcode)))
    }

    fn end_step(&mut self, Step { opcode, status_word }: Step, outcome: Result<(), Status>) -> Status {
        let body_bytes = self.reply.len() - self.result_start - RESULT_HEADER_BYTES;
        let outcome = outcome.and_then(|()| self.check_fits(body_bytes));
        let (status, failure_body) = (outcome.err().unwrap_or(Status::Ok), self.failure_body.take());
        if status != Status::Ok {
            self.reply.cut_at(status_word);
            self.reply.put(&status);
            match failure_body {
                Some(body) => self.reply.raw(&body),
                None if opcode == Opcode::SetAttr => _ = self.reply.put(&Bitmap::EMPTY),
                None => {}
            }
        }
        self.follows_layout_commit = opcode == Opcode::LayoutCommit;
        self.refreshed = self.refreshed.filter(|_| self.follows_layout_commit);
        self.position += 1;
        status
    }

    /// Checks that the operation may stand at this place in the COMPOUND (RFC 8881 section 18.46.3).
    fn check_position(&self, opcode: Opcode) -> Result<(), Status> {
        use Opcode::{BindConnToSession, CreateSession, DestroyClientId, DestroySession, ExchangeId};
        match (opcode, &self.sequence_state) {
            (Opcode::Illegal, _) => Err(Status::OpIllegal),
            (_, SequenceState::Forgotten) => Err(Status::RetryUncachedRep),
            (Opcode::Sequence, _) if self.position > 0 => Err(Status::SequencePos),
            (BindConnToSession, SequenceState::In(_)) => Err(Status::NotOnlyOp),
            (Opcode::Sequence, _) | (_, SequenceState::In(_)) => Ok(()),
            (ExchangeId | CreateSession | DestroySession | BindConnToSession | DestroyClientId, _) => {
                match self.header.count {
                    // Linux would report NFS4ERR_PERM at this stage as an I/O error.
                    1 => self.exports.admit(self.call.connection.peer()).map_err(|status| {
                        self.log_refusal(Refusal::of_export(status));
                        Status::Access
                    }),
                    _ => Err(Status::NotOnlyOp),
                }
            }
            _ => Err(Status::OpNotInSession),
        }
    }

    /// Gives the user whose groups must be looked up first. Operations that check no permission go on while the user
    /// database hangs.
    fn user_to_look_up(&self, opcode: Opcode) -> Option<u32> {
        use Opcode::{Close, DelegReturn, GetAttr, GetFh, LayoutCommit, LayoutReturn, Unlock};
        let mut cursors = self.current.iter().chain(&self.saved);
        let is_needed = self.membership.is_none()
            && cursors.any(|cursor| cursor.resolved.manages_groups())
            && !matches!(
                opcode,
                Close | DelegReturn | GetAttr | GetFh | LayoutCommit | LayoutReturn | Unlock
            );
        self.uid().filter(|_| is_needed)
    }

    /// Runs the operations until one fails, or the call turns out to be a retry.
    ///
    /// A future is copied as it is made, so the handlers are awaited right here and not in one for each step. Most of
    /// them are boxed, so that their state does not enlarge the future of every call.
    async fn run_operations(&mut self) -> Status {
        macro_rules! handlers {
            ($operation:expr, [$($common:ident => $inline:ident,)+] $($opcode:ident => $boxed:ident,)+) => {
                match $operation {
                    $(Opcode::$common => handlers!(@run std::convert::identity, $inline),)+
                    $(Opcode::$opcode => handlers!(@run Box::pin, $boxed),)+
                    Opcode::GetFh => self.get_fh(),
                    Opcode::GetAttr => self.get_attr().await,
                    Opcode::ReadDir => Box::pin(self.read_dir()).await,
                    _ => Err(Status::NotSupp),
                }
            };
            (@run $wrap:path, $handler:ident) => {
                match self.input.get() {
                    Ok(arguments) => {
                        let put = result_writer(&arguments);
                        $wrap(self.$handler(arguments)).await.map(|result| put(&mut self.reply, result))
                    }
                    Err(error) => Err(error.into()),
                }
            };
        }
        let (mut status, mut opcodes) = (Status::Ok, SmallVec::<[_; 8]>::new());
        while status == Status::Ok
            && self.position < self.header.count
            && !matches!(self.sequence_state, SequenceState::Replay(_))
        {
            let (step, mut outcome) = self.begin_step();
            if let Some(uid) = self.user_to_look_up(step.opcode).filter(|_| outcome.is_ok()) {
                outcome = Box::pin(self.look_up_groups(uid)).await;
            }
            if outcome.is_ok() {
                outcome = handlers! {
                    step.opcode,
                    [
                        Sequence => sequence,
                        PutFh => put_fh,
                        Lookup => lookup,
                        Access => access,
                        Close => close,
                        LayoutReturn => layout_return,
                        DelegReturn => deleg_return,
                    ]
                    ExchangeId => exchange_id,
                    CreateSession => create_session,
                    DestroySession => destroy_session,
                    DestroyClientId => destroy_client_id,
                    BindConnToSession => bind_connection,
                    BackchannelCtl => backchannel_ctl,
                    ReclaimComplete => reclaim_complete,
                    TestStateId => test_stateid,
                    FreeStateId => free_stateid,
                    PutRootFh => put_root_fh,
                    PutPubFh => put_pub_fh,
                    SaveFh => save_fh,
                    RestoreFh => restore_fh,
                    LookupParent => lookup_parent,
                    SecInfo => sec_info,
                    SecInfoNoName => sec_info_no_name,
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
                    LayoutError => layout_error,
                    LayoutStats => layout_stats,
                };
            }
            status = self.end_step(step, outcome);
            opcodes.push(step.opcode);
        }
        self.server.metrics.calls.count(&opcodes, status);
        status
    }

    async fn look_up_groups(&mut self, uid: u32) -> Result<(), Status> {
        self.membership = Some(self.server.groups.of(uid).await?);
        Ok(())
    }

    fn free_slot(&self) {
        if let SequenceState::In(slot) = &self.sequence_state {
            let bytes = self.reply.len();
            let asked =
                slot.arguments.cache_this && bytes <= slot.limits().cached_response_bytes_max as usize;
            let cached = (asked || bytes <= ALWAYS_CACHED_BYTES_MAX).then(|| self.reply.copy_to_bytes());
            slot.finish(cached, self.server.fs.db().now());
        }
    }

    /// The reply's length if this operation's result had a body of `bytes`.
    pub fn reply_bytes_with(&self, bytes: usize) -> usize {
        // One more result must still fit, to say that it does not.
        let reserve = if self.position + 1 < self.header.count { RESULT_HEADER_BYTES } else { 0 };
        RPC_HEADER_BYTES + self.result_start + RESULT_HEADER_BYTES + bytes + reserve
    }

    pub fn check_fits(&self, bytes: usize) -> Result<(), Status> {
        self.slot().map_or(Ok(()), |slot| slot.check_fits(self.reply_bytes_with(bytes)))
    }

    /// The largest body that this operation's result may have.
    pub fn room(&self) -> Result<usize, Status> {
        Ok((self.slot()?.limits().response_bytes_max as usize).saturating_sub(self.reply_bytes_with(0)))
    }

    pub fn log_refusal(&self, refusal: Refusal) {
        self.server.log_refusal(self.call.connection.peer(), refusal);
    }

    pub fn slot(&self) -> Result<&SlotUse, Status> {
        match &self.sequence_state {
            SequenceState::In(slot) => Ok(slot),
            _ => Err(Status::OpNotInSession),
        }
    }

    pub fn client(&self) -> Result<&Arc<Client>, Status> {
        self.slot().map(SlotUse::client)
    }

    pub fn resolved(&self) -> Result<Resolved<'a>, Status> {
        self.current.ok_or(Status::NoFileHandle)?.resolved.usable()
    }

    /// The current file, for an operation that only gives back what the client holds. A revoked handle will do.
    pub fn held_file(&self) -> Result<FileId, Status> {
        Ok(self.current.ok_or(Status::NoFileHandle)?.resolved.file)
    }

    pub fn saved_resolved(&self) -> Result<Resolved<'a>, Status> {
        self.saved.ok_or(Status::NoFileHandle)?.resolved.usable()
    }

    /// As the client sent it, before any squashing.
    pub fn uid(&self) -> Option<u32> {
        match &self.call.credential {
            Credential::Sys(user) => Some(user.uid),
            Credential::None => None,
        }
    }

    pub fn caller(&self, resolved: Resolved) -> Caller {
        resolved.caller(&self.call.credential, self.membership.as_ref().and_then(Option::as_deref))
    }

    pub fn move_to(&mut self, resolved: Resolved<'a>) {
        self.current = Some(Cursor { resolved, stateid: None });
    }

    /// Makes `stateid` the current one, and hands it back.
    pub fn adopt(&mut self, stateid: StateId) -> StateId {
        if let Some(cursor) = &mut self.current {
            cursor.stateid = Some(stateid);
        }
        stateid
    }

    /// Puts the current stateid in the place of its special value, at whatever seqid it has by now
    /// (RFC 8881 section 8.2.3).
    pub fn resolve(&self, stateid: StateId) -> Result<StateId, Status> {
        let exact = self.resolve_exactly(stateid)?;
        Ok(if stateid == StateId::CURRENT { StateId { seqid: 0, ..exact } } else { exact })
    }

    /// Resolves a stateid with its seqid, for CLOSE and OPEN_DOWNGRADE. They must not undo an OPEN that has run in
    /// between.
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
    pub async fn run<T>(&self, body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, Status>) -> Result<T, Status> {
        let mut dependency = Sequence::default();
        let outcome = self.server.fs.run(Retry::Briefly, body).await.merge_into(&mut dependency);
        if dependency > self.depends_on.get() {
            self.depends_on.raise(dependency);
        }
        outcome
    }

    /// Runs a transaction on what clients hold of one file.
    pub async fn change_state<T>(
        &self,
        file: FileId,
        change: impl Fn(&mut FileState, Instant) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.run(|tx| {
            let now = tx.now();
            change(tx.file_state_mut(file)?, now)
        })
        .await
    }

    /// Gives what clients hold of a file, without its lock.
    pub fn peek_state(&self, file: FileId) -> FileRef {
        self.server.fs.state().files().peek(file)
    }

    /// As `run`, for a body that checks whether a file is in doubt. Such a wait is long, and after NFS4ERR_DELAY Linux
    /// would rest for up to 15 s beyond its end, so the call is held.
    pub async fn run_past_doubt<T>(
        &self,
        mut body: impl FnMut(&mut Tx<'_, 'a>, &mut Inquiry) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let (mut inquiry, mut held_since) = (Inquiry::default(), None);
        loop {
            let outcome = self.run(|tx| body(tx, &mut inquiry)).await;
            if !matches!(outcome, Err(Status::Delay)) || !inquiry.take_held() {
                return outcome;
            }
            let slot = self.slot()?;
            let may_stay = slot.arguments.slot < slot.limits().requests_max / DOUBT_SLOT_SHARE
                && held_since.get_or_insert_with(Instant::now).elapsed() < DOUBT_HOLD_TIME_MAX
                && !self.call.connection.is_closed()
                && std::ptr::eq(self.exports, &*self.server.exports.current());
            if !may_stay {
                return outcome;
            }
            slot.client().renew(self.server.fs.db().now());
        }
    }
}

/// Ties a handler's result type to its arguments' operation.
fn result_writer<A: Operation>(_: &A) -> impl Fn(&mut Encoder, A::Ok) + use<A> {
    |reply, result| result.encode(reply)
}
