//! The headers of ONC RPC calls and replies (RFC 5531 section 9).

use super::{Decoder, Encoder, List, Opaque, Xdr, XdrError, xdr_enum, xdr_struct, xdr_union};

const RPC_VERSION: u32 = 2;
const AUTH_NONE: u32 = 0;
const AUTH_SYS: u32 = 1;
const AUTH_BYTES_MAX: usize = 400;

const AUTH_BAD_CREDENTIAL: u32 = 1;
const AUTH_BAD_VERIFIER: u32 = 3;
pub const AUTH_TOO_WEAK: u32 = 5;

xdr_enum! {
    pub enum Direction { Call = 0, Reply = 1 }
}

xdr_struct! {
    /// The first two words of every message.
    #[derive(Copy)]
    pub struct Envelope {
        pub xid: u32,
        pub direction: Direction,
    }

    #[derive(Default)]
    pub struct OpaqueAuth {
        pub flavor: u32,
        pub body: Opaque<AUTH_BYTES_MAX>,
    }

    /// An AUTH_SYS credential (RFC 5531 appendix A).
    #[derive(Default)]
    pub struct AuthSys {
        pub stamp: u32,
        pub machine: Opaque<255>,
        pub uid: u32,
        pub gid: u32,
        pub gids: List<u32, 16>,
    }
}

xdr_union! {
    pub enum ReplyHeader {
        Accepted { verifier: OpaqueAuth, status: Acceptance } = 0,
        Denied(Denial) = 1,
    }

    #[derive(Copy)]
    pub enum Acceptance {
        Success = 0,
        ProgramUnavailable = 1,
        VersionMismatch { low: u32, high: u32 } = 2,
        ProcedureUnavailable = 3,
        GarbageArguments = 4,
        SystemError = 5,
    }

    #[derive(Copy)]
    pub enum Denial {
        RpcMismatch { low: u32, high: u32 } = 0,
        /// An `auth_stat`. New flavours add values, so it stays a number.
        Auth(u32) = 1,
    }
}

impl ReplyHeader {
    pub fn accepted(status: Acceptance) -> Self {
        Self::Accepted { verifier: OpaqueAuth::default(), status }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Credential {
    None,
    Sys(AuthSys),
}

impl Xdr for Credential {
    fn encode(&self, out: &mut Encoder) {
        match self {
            Self::None => out.put(&OpaqueAuth::default()),
            Self::Sys(identity) => out.put(&AUTH_SYS).nest(|out| identity.encode(out)),
        };
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        let OpaqueAuth { flavor, body } = input.get()?;
        match flavor {
            AUTH_NONE => Ok(Self::None),
            AUTH_SYS => AuthSys::from_bytes(body.0).map(Self::Sys),
            value => Err(XdrError::BadValue { name: "authentication flavour", value }),
        }
    }
}

/// What a call asks for and who asks: the header of a call, after its [`Envelope`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub program: u32,
    pub version: u32,
    pub procedure: u32,
    pub credential: Credential,
}

/// Why the header of a call is not acceptable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderError {
    /// The header is refused with this reply of the protocol.
    Denied(Denial),
    Malformed(XdrError),
}

impl From<XdrError> for HeaderError {
    fn from(error: XdrError) -> Self {
        Self::Malformed(error)
    }
}

impl Target {
    pub fn encode(&self, out: &mut Encoder) {
        out.put(&RPC_VERSION).put(&self.program).put(&self.version).put(&self.procedure);
        out.put(&self.credential).put(&OpaqueAuth::default());
    }

    pub fn decode(input: &mut Decoder) -> Result<Self, HeaderError> {
        if input.get::<u32>()? != RPC_VERSION {
            return Err(HeaderError::Denied(Denial::RpcMismatch { low: RPC_VERSION, high: RPC_VERSION }));
        }
        let (program, version, procedure) = (input.get()?, input.get()?, input.get()?);
        let credential = input.get().map_err(|_| HeaderError::Denied(Denial::Auth(AUTH_BAD_CREDENTIAL)))?;
        match input.get() {
            Ok(OpaqueAuth { flavor: AUTH_NONE, .. }) => Ok(Self { program, version, procedure, credential }),
            _ => Err(HeaderError::Denied(Denial::Auth(AUTH_BAD_VERIFIER))),
        }
    }
}
