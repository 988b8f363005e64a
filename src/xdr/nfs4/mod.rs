//! NFSv4.1 (RFC 8881), NFSv4.2 (RFC 7862, 8275, 8276, 9754) and flexible files (RFC 8435).
//!
//! There is no union of all operations. A reader takes the [`Opcode`], then that operation's `XArgs`;
//! a result is the opcode, a [`Status`] and, on success, `XOk`. [`Operation`] ties the three together.
//! The few errors that have a body have a type of their own. Names are bytes, never text.

/// A word of flags. Unknown bits survive decoding, so that the receiver can refuse them.
macro_rules! xdr_flags {
    ($($(#[$meta:meta])* pub struct $name:ident { $($flags:tt)* })+) => {$(
        bitflags::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct $name: u32 { $($flags)* }
        }

        impl $crate::Xdr for $name {
            fn encode(&self, out: &mut $crate::Encoder) {
                out.put(&self.bits());
            }

            fn decode(input: &mut $crate::Decoder) -> Result<Self, $crate::XdrError> {
                input.get().map(Self::from_bits_retain)
            }
        }
    )+};
}

mod acl;
mod attributes;
mod base;
mod bitmap;
mod callback;
mod compound;
mod flexfiles;
mod io;
mod layout;
mod lock;
mod namespace;
mod open;
mod session;
mod sparse;
mod status;
mod xattr;

pub use self::{
    acl::*, attributes::*, base::*, bitmap::*, callback::*, compound::*, flexfiles::*, io::*, layout::*,
    lock::*, namespace::*, open::*, session::*, sparse::*, status::*, xattr::*,
};
