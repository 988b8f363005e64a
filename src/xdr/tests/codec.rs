use bytes::Bytes;
use fanfs_xdr::{Decoder, Encoder, List, Opaque, Xdr, XdrError, xdr_enum, xdr_struct, xdr_union};
use proptest::collection::vec;
use proptest::prelude::*;
use xdr_codec::{pack, pack_flex, pack_opaque_array, pack_opaque_flex, pack_string};

xdr_enum! {
    enum Colour { Red = 0, Blue = 70_000 }
}

xdr_struct! {
    struct Count(u32);

    struct Numbers {
        count: Count,
        int: i32,
        unsigned: u64,
        hyper: i64,
    }
}

xdr_union! {
    /// A value with every form that the codec and the macros know.
    enum Value {
        Void = 0,
        Numbers(Numbers) = 1,
        Choices { flag: bool, colour: Colour, optional: Option<u64> } = 2,
        Fixed([u8; 5]) = 3,
        Payload(Bytes) = 4,
        Bounded { bytes: Opaque<9>, list: List<u32, 4> } = 5,
        Text(String) = 0xffff_fff0,
    }
}

fn value() -> impl Strategy<Value = Value> {
    let colour = prop_oneof![Just(Colour::Red), Just(Colour::Blue)];
    // Around the length from which a payload becomes a chunk of its own.
    let payload = (prop_oneof![0..9usize, 8188..8197usize], any::<u8>());
    prop_oneof![
        Just(Value::Void),
        any::<(u32, i32, u64, i64)>().prop_map(|(count, int, unsigned, hyper)| {
            Value::Numbers(Numbers { count: Count(count), int, unsigned, hyper })
        }),
        (any::<bool>(), colour, any::<Option<u64>>()).prop_map(|(flag, colour, optional)| Value::Choices {
            flag,
            colour,
            optional
        }),
        any::<[u8; 5]>().prop_map(Value::Fixed),
        payload.prop_map(|(length, seed)| Value::Payload((0..length).map(|at| at as u8 ^ seed).collect())),
        (vec(any::<u8>(), 0..=9), vec(any::<u32>(), 0..=4))
            .prop_map(|(bytes, list)| Value::Bounded { bytes: Opaque(bytes.into()), list: List(list) }),
        ".{0,9}".prop_map(Value::Text),
    ]
}

fn pack_with_xdr_codec(value: &Value, out: &mut Vec<u8>) -> xdr_codec::Result<()> {
    match value {
        Value::Void => pack(&0u32, out)?,
        Value::Numbers(Numbers { count, int, unsigned, hyper }) => {
            pack(&1u32, out)?;
            pack(&count.0, out)?;
            pack(int, out)?;
            pack(unsigned, out)?;
            pack(hyper, out)?;
        }
        Value::Choices { flag, colour, optional } => {
            pack(&2u32, out)?;
            pack(flag, out)?;
            pack(&if *colour == Colour::Red { 0 } else { 70_000 }, out)?;
            pack(optional, out)?;
        }
        Value::Fixed(bytes) => {
            pack(&3u32, out)?;
            pack_opaque_array(bytes, 5, out)?;
        }
        Value::Payload(bytes) => {
            pack(&4u32, out)?;
            pack_opaque_flex(bytes, None, out)?;
        }
        Value::Bounded { bytes, list } => {
            pack(&5u32, out)?;
            pack_opaque_flex(bytes, Some(9), out)?;
            pack_flex(list, Some(4), out)?;
        }
        Value::Text(text) => {
            pack(&0xffff_fff0u32, out)?;
            pack_string(text, None, out)?;
        }
    }
    Ok(())
}

fn words(words: &[u32]) -> Bytes {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn both_directions_agree_with_xdr_codec(values in vec((value(), any::<bool>()), 0..8)) {
        let (mut ours, mut theirs) = (Encoder::new(), Vec::new());
        for (value, is_appended) in &values {
            pack_with_xdr_codec(value, &mut theirs).unwrap();
            if *is_appended {
                ours.append(Encoder::of(value));
            } else {
                ours.put(value);
            }
            prop_assert_eq!(ours.len(), theirs.len());
        }
        prop_assert_eq!(&ours.clone().into_chunks().collect::<Vec<_>>().concat(), &theirs);
        prop_assert_eq!(&ours.into_bytes(), &theirs);

        let mut input = Decoder::new(theirs.into());
        for (value, _) in values {
            prop_assert_eq!(input.get(), Ok(value));
        }
        prop_assert_eq!(input.remaining(), 0);
    }

    #[test]
    fn a_value_cut_short_is_truncated(value in value(), missing in 1..40usize) {
        let bytes = value.to_bytes();
        let short = bytes.slice(..bytes.len().saturating_sub(missing));
        prop_assert_eq!(Value::from_bytes(short), Err(XdrError::Truncated));
    }

    #[test]
    fn noise_decodes_to_an_error_or_to_a_value_of_that_length(
        noise in vec(prop_oneof![8 => 0..7u32, 1 => Just(0xffff_fff0), 1 => any::<u32>()], 0..40),
    ) {
        let mut input = Decoder::new(words(&noise));
        let mut remaining = input.remaining();
        while let Ok(value) = input.get::<Value>() {
            remaining -= Encoder::of(&value).len();
            prop_assert_eq!(input.remaining(), remaining);
            prop_assert_eq!(Value::from_bytes(value.to_bytes()), Ok(value));
        }
    }
}

#[test]
fn a_claimed_length_is_checked_before_any_item_is_made() {
    /// An item so large that room for the claimed number of them cannot be allocated.
    #[derive(Debug, PartialEq)]
    struct Unreachable([u8; 1 << 16]);

    impl Xdr for Unreachable {
        fn encode(&self, out: &mut Encoder) {
            out.put(&self.0);
        }

        fn decode(_: &mut Decoder) -> Result<Self, XdrError> {
            panic!("an item was decoded")
        }
    }

    let huge = || words(&[u32::MAX, 0]);
    assert_eq!(List::<Unreachable, { usize::MAX }>::from_bytes(huge()), Err(XdrError::Truncated));
    assert_eq!(Bytes::from_bytes(huge()), Err(XdrError::Truncated));
    assert_eq!(String::from_bytes(huge()), Err(XdrError::Truncated));
    let too_long = XdrError::TooLong { length: 3, limit: 2 };
    assert_eq!(List::<Unreachable, 2>::from_bytes(words(&[3, 0, 0, 0])), Err(too_long));
    assert_eq!(Opaque::<2>::from_bytes(words(&[3, 0])), Err(too_long));
}

#[test]
fn values_outside_a_type_are_named() {
    let bad = |name, value| XdrError::BadValue { name, value };
    assert_eq!(bool::from_bytes(words(&[2])), Err(bad("bool", 2)));
    assert_eq!(Colour::from_bytes(words(&[1])), Err(bad("Colour", 1)));
    assert_eq!(Value::from_bytes(words(&[6])), Err(bad("Value", 6)));
    assert_eq!(String::from_bytes(words(&[1, 0xff00_0000])), Err(XdrError::BadText));
}

#[test]
fn a_large_payload_is_never_copied() {
    let payload = Bytes::from(vec![7; 1 << 20]);
    let mut outer = Encoder::of(&1u32);
    outer.append(Encoder::of(&payload));
    assert!(outer.into_chunks().any(|chunk| chunk.as_ptr() == payload.as_ptr()));

    let message = payload.to_bytes();
    assert_eq!(Bytes::from_bytes(message.clone()).unwrap().as_ptr(), message[4..].as_ptr());
}
