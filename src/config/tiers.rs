//! The names of tiers and buckets.
//!
//! Nothing declares a tier of data servers, so any word would make a new one. Words that were most likely meant
//! otherwise are therefore refused. A bucket is declared, and its data is stored under its name, so it may have them.

use fanfs_layout::{Destination, Tier};

use super::error::{Fault, quoted};
use super::policies::Buckets;
use super::{units, values};

const NAME_BYTES_MAX: usize = 63;
const CACHE_IS_A_TIER: &str =
    "name the tier of data servers that holds the cache, as in `cache: gpu`, or write `none`";

/// Parses a word that could name a tier or a bucket.
pub fn name(text: &str) -> Result<Tier, Fault> {
    if text == "none" {
        return Err(Fault::new("`none` cannot name a tier", "drives without a tier are in `default`"));
    }
    if text.contains("://") {
        let suggestion = "name the bucket under `mds.buckets`, and use that name";
        return Err(Fault::new("a URL cannot name a tier", suggestion));
    }
    if !(1..=NAME_BYTES_MAX).contains(&text.len()) || !text.chars().all(values::is_word_letter) {
        return Err(Fault::new(
            format!("{} cannot name a tier", quoted(text)),
            format!("write up to {NAME_BYTES_MAX} ASCII letters, digits, dots, dashes or underscores"),
        ));
    }
    Ok(Tier(text.to_owned()))
}

/// Parses a tier of data servers, where no bucket is known. Names such as `1` and `100g` are taken at their word.
pub fn parse_tier(text: &str) -> Result<Tier, Fault> {
    let tier = name(text)?;
    let suggestion = "name the `ds.tier` of some data servers; those without one are in `default`";
    if !tier.is_default() && text.eq_ignore_ascii_case(&Tier::default().0) {
        Err(other_case(text, &Tier::default()))
    } else if text.ends_with('.') {
        Err(Fault::new(format!("{} would be a new tier, for its last dot", quoted(text)), "remove the dot"))
    } else if values::means_off(text) || values::boolean(text).is_ok() {
        Err(Fault::new(format!("{} is a switch, and cannot name a tier", quoted(text)), suggestion))
    } else if units::resembles_size(text) && text.ends_with(['B', 'b', 'i']) {
        Err(Fault::new(format!("{} is a size, and cannot name a tier", quoted(text)), suggestion))
    } else {
        Ok(tier)
    }
}

fn other_case(text: &str, meant: &Tier) -> Fault {
    Fault::new(
        format!("{} would be a new tier, since case counts", quoted(text)),
        format!("write `{}`", meant.0),
    )
}

pub fn of_drives(text: &str, buckets: &Buckets) -> Result<Tier, Fault> {
    match destination(text, buckets)? {
        Destination::Drives(tier) => Ok(tier),
        _ => Err(Fault::new(
            format!("{} is a bucket", quoted(text)),
            "name a tier of data servers, such as gpu",
        )),
    }
}

/// Parses the value of a rule's `tier`.
pub fn destination(text: &str, buckets: &Buckets) -> Result<Destination, Fault> {
    let tier = name(text)?;
    if buckets.contains_key(&tier) {
        return Ok(Destination::Bucket(tier));
    }
    match buckets.keys().find(|bucket| !tier.is_default() && bucket.0.eq_ignore_ascii_case(text)) {
        Some(bucket) => Err(other_case(text, bucket)),
        None => parse_tier(text).map(Destination::Drives),
    }
}

/// Parses the value of a rule's `cache`. It is easily taken for a switch, or for a size like `mds.cache`.
pub fn cache(text: &str, buckets: &Buckets) -> Result<Option<Tier>, Fault> {
    let is_numbered_tier = matches!(text.as_bytes(), [b'1'..=b'9']);
    if text == "none" {
        Ok(None)
    } else if values::means_off(text) || text == "0" {
        Err(Fault::new(format!("{} would be the name of a tier", quoted(text)), "write `none` for no cache"))
    } else if values::boolean(text).is_ok() {
        Err(Fault::new(format!("{} is a switch, not a tier", quoted(text)), CACHE_IS_A_TIER))
    } else if units::resembles_size(text) && !is_numbered_tier {
        Err(Fault::new(format!("{} is a size, not a tier", quoted(text)), CACHE_IS_A_TIER))
    } else {
        of_drives(text, buckets).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dot_may_be_inside_a_name_but_not_end_it() {
        assert_eq!(parse_tier("nvme.gen5").unwrap().0, "nvme.gen5");
        assert!(parse_tier("default.").unwrap_err().to_string().contains("remove the dot"));
    }
}
