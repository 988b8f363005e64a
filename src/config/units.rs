//! Sizes, rates and durations. A unit that could mean two things is refused, with a spelling for each.

use std::time::Duration;

use super::error::{Fault, quoted};

const PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];

/// A number with the prefix of its unit, and whatever follows that.
struct Quantity<'a> {
    number: &'a str,
    /// The number without its decimal point, so that it is `digits / scale`.
    digits: u128,
    scale: u128,
    /// The prefix's index in [`PREFIXES`].
    power: u32,
    /// The prefix as it was typed, with its `i`.
    prefix: &'a str,
    unit: &'a str,
}

impl<'a> Quantity<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number = number.trim_end();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let begins_with = |prefix: &str| suffix.get(..1).is_some_and(|it| it.eq_ignore_ascii_case(prefix));
        let power = PREFIXES.into_iter().position(begins_with).unwrap_or(0);
        let (prefix, unit) = suffix.split_at(match power {
            0 => 0,
            _ if suffix[1..].starts_with(['i', 'I']) => 2,
            _ => 1,
        });
        Some(Self {
            number,
            digits: format!("{whole}{fraction}").parse().ok()?,
            scale: 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?,
            power: power as u32,
            prefix,
            unit,
        })
    }

    fn times(&self, base: u128) -> Option<u64> {
        u64::try_from(self.digits.checked_mul(base.pow(self.power))? / self.scale).ok()
    }

    fn is_binary(&self) -> bool {
        self.prefix.len() == 2
    }

    /// Whether the unit means bits. A small `b` counts only beside a capital, since `64 mib` was typed with no regard
    /// to case.
    fn counts_bits(&self) -> bool {
        let is_bit =
            |unit: &str| ["bit", "bits", "bitps", "be"].iter().any(|it| unit.eq_ignore_ascii_case(it));
        is_bit(self.unit)
            || self.unit == "bps"
            || self.unit == "b" && self.prefix.contains(char::is_uppercase)
    }

    fn bytes(&self) -> Option<u64> {
        // A fraction of a byte shows that the unit was left out.
        let is_whole = self.power > 0 || self.scale == 1;
        self.times(1024).filter(|_| is_whole && matches!(self.unit, "" | "b" | "B"))
    }

    /// The same number of bytes, in the spelling that leaves no doubt.
    fn as_bytes(&self) -> String {
        let binary = if self.power > 0 { "i" } else { "" };
        format!("{}{}{binary}B", self.number, PREFIXES[self.power as usize])
    }
}

/// The fault of a number such as `1,5`, if `text` has one.
fn comma(text: &str) -> Option<Fault> {
    let (before, after) = text.split_once(',')?;
    let decimals = after.bytes().take_while(u8::is_ascii_digit).count();
    if decimals == 0 || !before.ends_with(|letter: char| letter.is_ascii_digit()) {
        return None;
    }
    let (fraction, thousands) = (quoted(&text.replace(',', ".")), quoted(&text.replace(',', "")));
    let suggestion = if after.contains([',', '.']) {
        format!("write {thousands}")
    } else if decimals == 3 {
        format!("write {thousands} if it marks thousands, or {fraction} if it marks a fraction")
    } else {
        format!("write a decimal point, as in {fraction}")
    };
    Some(Fault::new(format!("{} has a comma", quoted(text)), suggestion))
}

/// Parses a size. Every unit is a power of 1024 however it is spelled: `64M`, `64MB` and `64 mib` are one size.
pub fn size(text: &str) -> Result<u64, Fault> {
    let quantity = Quantity::parse(text);
    if let Some(bits) = quantity.as_ref().filter(|it| it.counts_bits()) {
        let cause = format!("{} counts bits, and a size is in bytes", quoted(text));
        return Err(Fault::new(cause, format!("write {} for that many bytes", bits.as_bytes())));
    }
    quantity.and_then(|it| it.bytes()).ok_or_else(|| {
        comma(text).unwrap_or_else(|| {
            Fault::new(
                format!("{} is not a size", quoted(text)),
                "write a number and a unit, as in 64MiB or 1.5GiB",
            )
        })
    })
}

/// Whether `text` begins as a size does, and has no more than a unit after its number.
pub fn resembles_size(text: &str) -> bool {
    Quantity::parse(&text.replace(',', ".")).is_some_and(|it| matches!(it.unit, "" | "b" | "B"))
}

/// Parses a rate in bytes a second. Links are rated in bits, so here `2gb` is in doubt too.
pub fn rate(text: &str) -> Result<u64, Fault> {
    let quantity = Quantity::parse(text.strip_suffix("/s").unwrap_or(text).trim_end());
    let may_count_bits = |it: &&Quantity| it.counts_bits() || it.unit == "b" && !it.is_binary();
    if let Some(bits) = quantity.as_ref().filter(may_count_bits)
        && let Some(count) = bits.times(if bits.is_binary() { 1024 } else { 1000 })
    {
        let mebibytes = ((count / 8) >> 20).max(1);
        return Err(Fault::new(
            format!("{} reads as bits a second, and a rate is in bytes", quoted(text)),
            format!("write {mebibytes}MiB/s for that many bits, or {}/s for bytes", bits.as_bytes()),
        ));
    }
    quantity.and_then(|it| it.bytes()).ok_or_else(|| {
        comma(text).unwrap_or_else(|| {
            Fault::new(format!("{} is not a rate", quoted(text)), "write bytes a second, as in 256MiB/s")
        })
    })
}

pub fn duration(text: &str) -> Result<Duration, Fault> {
    if let Ok(number) = text.parse::<u64>() {
        return Err(Fault::new(format!("{number} has no unit"), format!("did you mean {number}s?")));
    }
    humantime::parse_duration(&text.to_lowercase()).map_err(|_| {
        comma(text).unwrap_or_else(|| {
            Fault::new(
                format!("{} is not a duration", quoted(text)),
                "write a number and a unit, as in 90s or 2m",
            )
        })
    })
}

/// Parses a duration that may well span months, where `6M` must not pass for six minutes.
pub fn long_duration(text: &str) -> Result<Duration, Fault> {
    if text.split(|letter: char| !letter.is_alphabetic()).any(|unit| unit == "M") {
        return Err(Fault::new(
            format!("{} may be minutes or months", quoted(text)),
            "write it as in 6min or 180d",
        ));
    }
    duration(text)
}

/// Parses the value of a flag such as `--timeout`, where zero needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, Fault> {
    if text == "0" { Ok(Duration::ZERO) } else { long_duration(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in
            ["64MiB", "64M", "64 mib", "64MB", "64Mi", "65536k", "0.0625 GiB", "67108864", "67108864B"]
        {
            assert_eq!(size(text).ok(), Some(64 << 20), "{text}");
            assert_eq!(rate(text).ok(), Some(64 << 20), "{text}");
            assert_eq!(rate(&format!("{text}/s")).ok(), Some(64 << 20), "{text}");
        }
        for text in ["M", "-1M", "1.5", "1.2.3M", "64 MiBs", "64iB", "64X", "1e3", "16384P", "6 4M", "1é"] {
            assert_eq!((size(text).ok(), rate(text).ok()), (None, None), "{text}");
        }
    }

    #[test]
    fn bits_are_refused_with_their_worth_in_bytes() {
        for text in ["2Gb/s", "2Gb", "2gb/s", "2 Gbit/s", "2GBit", "2Gbps", "2gbps", "2GbE"] {
            let message = rate(text).unwrap_err().to_string();
            assert!(message.ends_with("238MiB/s for that many bits, or 2GiB/s for bytes"), "{message}");
        }
        assert!(rate("2Gib/s").unwrap_err().to_string().contains("256MiB/s"));
        assert!(rate("800Mbps").unwrap_err().to_string().contains("95MiB/s"));
        for text in ["10Gb", "10Gib", "10Gbit"] {
            assert!(size(text).unwrap_err().to_string().contains("write 10GiB"), "{text}");
        }
    }

    #[test]
    fn a_comma_is_never_guessed_at() {
        for (fault, words) in [
            (size("1,5 GiB").unwrap_err(), "as in \"1.5 GiB\""),
            (size("1,024MiB").unwrap_err(), "\"1024MiB\" if it marks thousands, or \"1.024MiB\""),
            (size("1,048,576").unwrap_err(), "write \"1048576\""),
            (rate("1,5GiB/s").unwrap_err(), "\"1.5GiB/s\""),
            (duration("1,5h").unwrap_err(), "\"1.5h\""),
        ] {
            assert!(fault.to_string().contains(words), "{fault}");
        }
        assert_eq!(duration("1.5h").unwrap(), Duration::from_mins(90));
    }

    #[test]
    fn a_flag_takes_the_durations_of_the_file() {
        assert_eq!(parse_duration("12H").unwrap(), Duration::from_hours(12));
        assert_eq!(parse_duration("0").unwrap(), Duration::ZERO);
        assert!(parse_duration("10M").unwrap_err().to_string().contains("minutes or months"));
    }
}
