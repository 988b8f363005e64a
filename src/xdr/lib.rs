//! The XDR codec and the wire types of RPC, NFSv3, NFSv4.2 and flexible files. No I/O.

mod codec;
mod derive;
mod encoder;
pub mod nfs3;
pub mod nfs4;
pub mod rpc;

pub use codec::{Decoder, List, Opaque, Xdr, XdrError, padding};
pub use encoder::{Encoder, Word};
