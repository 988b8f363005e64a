//! The operations on client ids, sessions and stateids.

use std::hash::BuildHasher;

use bytes::Bytes;
use fanfs_rpc::Credential;
use fanfs_xdr::Opaque;
use fanfs_xdr::nfs4::*;

use super::compound::{Compound, Standing};
use crate::state::Fallback;
use crate::state::{Principal, Request, SERVER_NAME, Sequenced};

/// How much of a request tells it from another. The operations and the file handle come first.
const FINGERPRINT_BYTES: usize = 256;
/// A session id and five numbers.
const SEQUENCE_RESULT_BYTES: usize = 36;

impl Compound<'_> {
    fn principal(&self) -> Principal {
        match &self.call.credential {
            Credential::Sys(user) => Principal(Some(user.uid)),
            Credential::None => Principal(None),
        }
    }

    pub async fn exchange_id(&mut self, arguments: ExchangeIdArgs) -> Result<ExchangeIdOk, Status> {
        let mut allowed = ExchangeIdFlags::all() - ExchangeIdFlags::CONFIRMED_R;
        // Undefined in NFSv4.1; an NFSv4.2 client SHOULD set it (RFC 7862 section 14.1.4).
        allowed.set(ExchangeIdFlags::SUPP_FENCE_OPS, self.header.minor_version > 1);
        if !allowed.contains(arguments.flags) {
            return Err(Status::Inval);
        }
        match arguments.state_protect {
            StateProtectArgs::None => {}
            // Both need RPCSEC_GSS.
            StateProtectArgs::MachineCredential(_) => return Err(Status::Inval),
            StateProtectArgs::Ssv { .. } => return Err(Status::EncrAlgUnsupp),
        }
        let (principal, address) = (self.principal(), self.call.connection.peer().ip());
        let update = arguments.flags.contains(ExchangeIdFlags::UPD_CONFIRMED_REC_A);
        let exchanged = self
            .run(|core| core.exchange_id((&arguments.owner, arguments.verifier), principal, address, update))
            .await?;
        if let Some(implementation) = &arguments.implementation {
            self.server
                .lock()
                .state
                .note_fallback(exchanged.client, Fallback::of_implementation(&implementation.name));
        }
        let mut flags = ExchangeIdFlags::USE_PNFS_MDS;
        flags.set(ExchangeIdFlags::CONFIRMED_R, exchanged.confirmed);
        // Owner and scope stay the same over restarts, or clients would not reclaim.
        let identity = Opaque(Bytes::copy_from_slice(&self.server.volume.cluster.0));
        Ok(ExchangeIdOk {
            client: exchanged.client,
            sequence: exchanged.sequence,
            flags,
            state_protect: StateProtectOk::None,
            server_minor_id: 0,
            server_major_id: identity.clone(),
            server_scope: identity,
            implementation: Some(Implementation {
                domain: Bytes::new(),
                name: SERVER_NAME.into(),
                date: Time::default(),
            }),
        })
    }

    pub async fn create_session(&mut self, arguments: CreateSessionArgs) -> Result<CreateSessionOk, Status> {
        let (principal, connection, minor_version) =
            (self.principal(), &self.call.connection, self.header.minor_version);
        self.run(|core| core.create_session(&arguments, principal, connection, minor_version)).await
    }

    pub async fn destroy_session(
        &mut self,
        DestroySessionArgs(session): DestroySessionArgs,
    ) -> Result<(), Status> {
        if self.turn().is_ok_and(|turn| turn.arguments.session == session)
            && self.position + 1 < self.header.count
        {
            return Err(Status::NotOnlyOp);
        }
        self.server.lock().state.destroy_session(session, &self.call.connection)?;
        if let Some(refusal) = self.server.refusals.take_miss(session) {
            self.log_refusal(refusal);
        }
        Ok(())
    }

    pub async fn destroy_client_id(
        &mut self,
        DestroyClientIdArgs(client): DestroyClientIdArgs,
    ) -> Result<(), Status> {
        self.run(|core| core.destroy_client(client)).await
    }

    pub async fn bind_connection(
        &mut self,
        arguments: BindConnToSessionArgs,
    ) -> Result<BindConnToSessionOk, Status> {
        let channels = match arguments.channels {
            ChannelsAsked::Fore => ChannelsBound::Fore,
            ChannelsAsked::Back => ChannelsBound::Back,
            ChannelsAsked::ForeOrBoth | ChannelsAsked::BackOrBoth => ChannelsBound::Both,
        };
        self.server.lock().state.bind_connection(
            arguments.session,
            &self.call.connection,
            channels != ChannelsBound::Fore,
        )?;
        Ok(BindConnToSessionOk { session: arguments.session, channels, rdma: false })
    }

    pub async fn backchannel_ctl(&mut self, arguments: BackchannelCtlArgs) -> Result<(), Status> {
        let session = self.turn()?.arguments.session;
        self.server.lock().state.redirect_callbacks(session, &arguments)
    }

    pub async fn sequence(&mut self, arguments: SequenceArgs) -> Result<SequenceOk, Status> {
        self.server.refusals.note_call(&arguments);
        let start = self.input.peek(FINGERPRINT_BYTES);
        let fingerprint =
            foldhash::fast::FixedState::default().hash_one((self.principal().0, self.header.count, start));
        let request = Request {
            bytes: self.call.record_bytes,
            operations: self.header.count,
            fingerprint,
            reply_bytes: self.reply_bytes_with(SEQUENCE_RESULT_BYTES),
        };
        let core = &mut *self.server.lock();
        let reply;
        (self.standing, reply) =
            match core.state.sequence(arguments, &self.call.connection, request, core.now)? {
                Sequenced::New(turn, reply) => (Standing::In(turn), reply),
                Sequenced::Retry(reply, cached) => {
                    (cached.map_or(Standing::Forgotten, Standing::Replay), reply)
                }
            };
        Ok(reply)
    }

    pub async fn reclaim_complete(&mut self, arguments: ReclaimCompleteArgs) -> Result<(), Status> {
        if arguments.one_fs {
            // That is for a file system that has migrated, which none here does.
            return self.place().map(drop);
        }
        let client = self.client()?;
        self.run(|core| core.complete_reclaim(client)).await
    }

    pub async fn test_stateid(
        &mut self,
        TestStateIdArgs(stateids): TestStateIdArgs,
    ) -> Result<TestStateIdOk, Status> {
        let (client, core) = (self.client()?, self.server.lock());
        Ok(TestStateIdOk(stateids.iter().map(|&stateid| core.state.test_stateid(client, stateid)).collect()))
    }

    pub async fn free_stateid(&mut self, FreeStateIdArgs(stateid): FreeStateIdArgs) -> Result<(), Status> {
        let (client, stateid) = (self.client()?, self.resolve(stateid)?);
        self.run(|core| core.free_stateid(client, stateid)).await
    }
}
