//! Macros that declare a type together with its XDR form.

/// A struct whose fields follow each other on the wire, or a newtype with the form of its content.
#[macro_export]
macro_rules! xdr_struct {
    () => {};
    ($(#[$meta:meta])* $vis:vis struct $name:ident($field_vis:vis $inner:ty); $($rest:tt)*) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        $vis struct $name($field_vis $inner);

        impl $crate::Xdr for $name {
            #[inline]
            fn encode(&self, out: &mut $crate::Encoder) {
                out.put(&self.0);
            }

            #[inline]
            fn decode(input: &mut $crate::Decoder) -> ::std::result::Result<Self, $crate::XdrError> {
                input.get().map(Self)
            }
        }
        $crate::xdr_struct!($($rest)*);
    };
    (
        $(#[$meta:meta])* $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty),+ $(,)?
        }
        $($rest:tt)*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type),+ }

        impl $crate::Xdr for $name {
            #[inline]
            fn encode(&self, out: &mut $crate::Encoder) {
                $(out.put(&self.$field);)+
            }

            #[inline]
            fn decode(input: &mut $crate::Decoder) -> ::std::result::Result<Self, $crate::XdrError> {
                Ok(Self { $($field: input.get()?),+ })
            }
        }
        $crate::xdr_struct!($($rest)*);
    };
}

/// An enum of plain numbers. `as u32` and `from_number` convert.
#[macro_export]
macro_rules! xdr_enum {
    ($(
        $(#[$meta:meta])* $vis:vis enum $name:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $number:literal),+ $(,)?
        }
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        $vis enum $name { $($(#[$variant_meta])* $variant = $number),+ }

        impl $name {
            pub fn from_number(number: u32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl $crate::Xdr for $name {
            #[inline]
            fn encode(&self, out: &mut $crate::Encoder) {
                out.put(&(*self as u32));
            }

            #[inline]
            fn decode(input: &mut $crate::Decoder) -> ::std::result::Result<Self, $crate::XdrError> {
                let value = input.get()?;
                Self::from_number(value).ok_or($crate::XdrError::BadValue { name: stringify!($name), value })
            }
        }
    )+};
}

/// A discriminated union. An arm is `Name = 1`, `Name(Type) = 1` or `Name { field: Type } = 1`.
#[macro_export]
macro_rules! xdr_union {
    (@bind $name:ident $type:ty) => { $name };
    ($(
        $(#[$meta:meta])* $vis:vis enum $name:ident {$(
            $(#[$variant_meta:meta])* $variant:ident
            $(($inner:ty))?
            $({ $($(#[$field_meta:meta])* $field:ident: $type:ty),+ $(,)? })?
            = $number:literal
        ),+ $(,)?}
    )+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        $vis enum $name {
            $($(#[$variant_meta])* $variant $(($inner))? $({ $($(#[$field_meta])* $field: $type),+ })?),+
        }

        impl $crate::Xdr for $name {
            #[inline]
            fn encode(&self, out: &mut $crate::Encoder) {
                match self {$(
                    Self::$variant $(($crate::xdr_union!(@bind value $inner)))? $({ $($field),+ })? => {
                        out.put::<u32>(&$number);
                        $(out.put::<$inner>(value);)?
                        $($(out.put($field);)+)?
                    }
                )+}
            }

            #[inline]
            fn decode(input: &mut $crate::Decoder) -> ::std::result::Result<Self, $crate::XdrError> {
                match input.get::<u32>()? {
                    $($number => Ok(Self::$variant $((input.get::<$inner>()?))? $({ $($field: input.get()?),+ })?),)+
                    value => Err($crate::XdrError::BadValue { name: stringify!($name), value }),
                }
            }
        }
    )+};
}
