//! Building a COMPOUND, and reading its results in order.

use bytes::Bytes;
use fanfs_xdr::nfs4::{CompoundArgs, CompoundReply, FileHandle, Opcode, Operation, PutFhArgs, Status};
use fanfs_xdr::{Decoder, Encoder, Opaque};

#[derive(Clone, Default)]
pub struct Request {
    pub operations: Vec<u8>,
    pub count: u32,
}

impl Request {
    pub fn of(arguments: impl Operation) -> Self {
        Self::default().then(arguments)
    }

    pub fn at(handle: &FileHandle) -> Self {
        Self::of(PutFhArgs(handle.clone()))
    }

    pub fn then<O: Operation>(mut self, arguments: O) -> Self {
        let mut out = Encoder::of(&O::OPCODE);
        out.put(&arguments);
        self.operations.extend_from_slice(&out.into_bytes());
        self.count += 1;
        self
    }

    pub fn then_all(mut self, rest: &Self) -> Self {
        self.operations.extend_from_slice(&rest.operations);
        self.count += rest.count;
        self
    }

    pub fn encode(&self) -> Encoder {
        let mut out =
            Encoder::of(&CompoundArgs { tag: Opaque::default(), minor_version: 2, count: self.count });
        out.raw(&Bytes::copy_from_slice(&self.operations));
        out
    }
}

pub struct Results {
    /// That of the last operation that ran.
    pub status: Status,
    /// What has not been taken yet: further results, READDIR's items, or the body of an error.
    pub rest: Decoder,
    count: u32,
}

impl Results {
    pub fn new(mut reply: Decoder) -> Self {
        let CompoundReply { status, count, .. } = reply.get().unwrap();
        Self { status, count, rest: reply }
    }

    /// The next result, which must be of `O`, or the status that ended the COMPOUND before it.
    pub fn take<O: Operation>(&mut self) -> Result<O::Ok, Status> {
        self.count = self.count.checked_sub(1).ok_or(self.status)?;
        assert_eq!(self.rest.get::<Opcode>().unwrap(), O::OPCODE);
        match self.rest.get().unwrap() {
            Status::Ok => Ok(self.rest.get().unwrap()),
            status => Err(status),
        }
    }

    /// Steps over the PUTFH of [`Request::at`].
    pub fn after_handle(mut self) -> Result<Self, Status> {
        self.take::<PutFhArgs>().map(|()| self)
    }

    pub fn remainder(&self) -> &[u8] {
        self.rest.peek(self.rest.remaining())
    }
}
