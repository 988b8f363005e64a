//! The keys under `mds.policies` and `mds.buckets`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use fanfs_control::{Account, Bucket};
use fanfs_layout::{CHOICES_MAX, COPIES_MAX, Filter, Patterns, RULES_MAX, Rule, Stripe, Tier};
use fanfs_xdr::List;

use super::document::{Keys, Node, Section};
use super::error::{Fault, quoted};
use super::schema::SECTIONS;
use super::{tiers, units, values};

pub type Buckets = BTreeMap<Tier, Bucket>;

const BUCKETS_MAX: usize = 64;
const WORD_BYTES_MAX: usize = 255;
const PATH_BYTES_MAX: usize = 4095;
/// Typographic quotes. YAML takes them for a part of the text, which would then match no file.
const CURLY_QUOTES: [char; 4] = ['“', '”', '‘', '’'];
const IDLE_SECONDS: RangeInclusive<u64> = 1..=3650 * 24 * 3600;

pub const POLICY: Keys = Keys {
    place: "in a policy",
    known: &[
        "path",
        "name",
        "min_size",
        "max_size",
        "owner",
        "group",
        "tag",
        "idle_for",
        "stripe",
        "copies",
        "min_copies",
        "tier",
        "cache",
        "write",
    ],
    foreign: &[
        ("replicas", "copies"),
        ("bucket", "tier"),
        ("tags", "tag"),
        ("pattern", "name"),
        ("glob", "name"),
        ("size", "min_size"),
        ("uid", "owner"),
        ("user", "owner"),
        ("gid", "group"),
        ("age", "idle_for"),
    ],
};
pub const BUCKET: Keys = Keys {
    place: "in a bucket",
    known: &["url", "endpoint", "region", "profile", "credentials_file"],
    foreign: &[
        ("endpoint_url", "endpoint"),
        ("credentials", "credentials_file"),
        ("access_key", "credentials_file"),
        ("secret_key", "credentials_file"),
    ],
};

pub fn read_buckets(mds: &Section) -> Result<Buckets, Fault> {
    let mut buckets = Buckets::new();
    let example = "archive: {url: \"s3://bucket/prefix\"}";
    for node in mds.get("buckets").map(|node| node.named_items(example)).transpose()?.unwrap_or_default() {
        let name = tiers::name(node.key()).map_err(|fault| fault.under("buckets").at(node.line))?;
        if name.is_default() {
            return Err(
                node.fault("this is the name of the drives that have no tier", "call it `archive`, say")
            );
        }
        if buckets.len() == BUCKETS_MAX {
            return Err(node.fault(format!("there are more than {BUCKETS_MAX} buckets"), "use fewer"));
        }
        let section = node.section(&BUCKET, SECTIONS)?;
        let url = section.require("url", "\"s3://bucket/prefix\"")?.parse(bucket_url)?;
        let account = Account {
            region: section.optional("region", region)?,
            profile: section.optional("profile", profile)?,
            credentials_file: section.optional("credentials_file", credentials_file)?,
        };
        buckets.insert(name, Bucket { url, endpoint: section.optional("endpoint", endpoint)?, account });
    }
    Ok(buckets)
}

/// Checks a bucket's URL. It may hold keys, so no message repeats it.
fn bucket_url(text: &str) -> Result<String, Fault> {
    let fault = |cause| Fault::new(cause, "write it as in s3://bucket/prefix; the server goes in `endpoint`");
    let rest = text.strip_prefix("s3://").ok_or_else(|| fault("it does not start with s3://"))?;
    let rest = rest.trim_end_matches('/');
    let mut parts = rest.split('/');
    let bucket = parts.next().unwrap_or_default();
    if bucket.contains('@') {
        return Err(keys_in_url());
    }
    if !(1..=255).contains(&bucket.len()) || !bucket.chars().all(values::is_word_letter) {
        return Err(fault("it does not name a bucket"));
    }
    // S3's keys have 1024 bytes, and ours need some of them.
    let is_odd = |letter: char| letter.is_control() || "?#*".contains(letter);
    if rest.len() > 768 || parts.any(|part| matches!(part, "" | "." | "..") || part.contains(is_odd)) {
        return Err(fault("its prefix is too long, or is not a plain path"));
    }
    Ok(format!("s3://{rest}"))
}

fn endpoint(text: &str) -> Result<String, Fault> {
    let is_server = |url: &url::Url| {
        ["http", "https"].contains(&url.scheme()) && url.query().or(url.fragment()).is_none()
    };
    let url = url::Url::parse(text).ok().filter(is_server).ok_or_else(|| {
        Fault::new(
            "it is not the URL of a server",
            "write it as in https://s3.example.org or http://10.0.0.9:9000",
        )
    })?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(keys_in_url());
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn region(text: &str) -> Result<String, Fault> {
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.len() <= WORD_BYTES_MAX
        && text.chars().all(values::is_word_letter);
    if is_plain { Ok(text.into()) } else { Err(Fault::new("it is not a region", "write it as in eu-west-1")) }
}

fn profile(text: &str) -> Result<String, Fault> {
    if !(1..=WORD_BYTES_MAX).contains(&text.len())
        || text.contains(|it: char| it.is_control() || "[]".contains(it))
    {
        return Err(Fault::new(
            "it is not the name of a profile",
            "write the name of a section, without its brackets",
        ));
    }
    Ok(text.into())
}

/// Checks the path of a file with keys. Keys may have been written in its place, so no message repeats it.
fn credentials_file(text: &str) -> Result<String, Fault> {
    if !text.starts_with('/') || text.len() > PATH_BYTES_MAX || text.contains(char::is_control) {
        let advice = "write it as in /etc/fanfs/credentials; each data server reads its own";
        return Err(Fault::new("it is not an absolute path", advice));
    }
    Ok(text.into())
}

fn keys_in_url() -> Fault {
    Fault::new("keys do not go in the URL", "give the servers AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

pub fn read_rules(mds: &Section, buckets: &Buckets) -> Result<Vec<Rule>, Fault> {
    let rules = mds.get("policies").map(Node::items).unwrap_or_default();
    if let Some(extra) = rules.get(RULES_MAX) {
        return Err(extra
            .fault(format!("there are more than {RULES_MAX} rules"), "tag directories, and match the tags"));
    }
    rules.into_iter().map(|node| read_rule(node, buckets)).collect()
}

fn read_rule(node: Node, buckets: &Buckets) -> Result<Rule, Fault> {
    let section = node.section(&POLICY, SECTIONS)?;
    let (min_copies, copies) = (section.optional("min_copies", copies)?, section.optional("copies", copies)?);
    if copies.is_some() && min_copies > copies {
        let fault = Fault::new("`min_copies` is above `copies`", "lower the one, or raise the other");
        return Err(fault.at(section.line_of("min_copies")));
    }
    let rule = Rule {
        stripe: section.optional("stripe", stripe)?,
        path: section.optional("path", values::namespace_path)?.unwrap_or_default(),
        filter: read_filter(&section)?,
        copies,
        min_copies,
        destination: section.optional("tier", |text| tiers::destination(text, buckets))?,
        cache: section.optional("cache", |text| tiers::cache(text, buckets))?,
        writes_locally: section
            .optional("write", |text| values::choice(text, &[("local", true), ("durable", false)]))?,
    };
    let too_late =
        [("stripe", "min_size"), ("stripe", "max_size"), ("stripe", "idle_for"), ("write", "idle_for")];
    for (setting, condition) in too_late {
        if let Some(node) = section.get(setting).filter(|_| section.get(condition).is_some()) {
            let cause =
                format!("it is needed before a file is written, so it cannot depend on `{condition}`");
            return Err(node.fault(cause, "give it a rule of its own"));
        }
    }
    // Most likely its settings have slipped into a rule of their own, where they would hold for every file.
    if !(rule.holds_for_all() || rule.sets_placement() || rule.stripe.is_some()) {
        return Err(node.fault("the rule sets nothing", "add `tier`, `cache`, `copies` or another setting"));
    }
    Ok(rule)
}

fn read_filter(section: &Section) -> Result<Filter, Fault> {
    let (min_size, max_size) =
        (section.optional("min_size", units::size)?, section.optional("max_size", units::size)?);
    if max_size.is_some() && min_size > max_size {
        let fault = Fault::new("`min_size` is above `max_size`", "lower the one, or raise the other");
        return Err(fault.at(section.line_of("min_size")));
    }
    let names = Patterns::new(choices(section, "name", pattern)?).map_err(|_| {
        Fault::new("name: the patterns are too complex", "use fewer").at(section.line_of("name"))
    })?;
    Ok(Filter {
        names,
        min_size,
        max_size,
        owners: choices(section, "owner", id)?,
        groups: choices(section, "group", id)?,
        tags: choices(section, "tag", tag)?,
        idle_seconds: section.optional("idle_for", idle_seconds)?,
    })
}

/// Reads one value or a list, of which a file must match any.
fn choices<T>(
    section: &Section,
    key: &str,
    parser: fn(&str) -> Result<T, Fault>,
) -> Result<List<T, CHOICES_MAX>, Fault> {
    let items = section.get(key).map(|node| node.some_items("give it a value, or remove it")).transpose()?;
    let items = items.unwrap_or_default();
    if let Some(extra) = items.get(CHOICES_MAX) {
        return Err(
            extra.fault(format!("there are more than {CHOICES_MAX}"), "spread them over several rules")
        );
    }
    items.into_iter().map(|item| item.parse(parser)).collect()
}

fn pattern(text: &str) -> Result<String, Fault> {
    let fault = |cause: &str, suggestion| Fault::new(format!("{} {cause}", quoted(text)), suggestion);
    if text.contains('/') {
        return Err(fault(
            "has a slash",
            "`name` matches the last part of a path; name the directory in `path`",
        ));
    }
    if text.contains(CURLY_QUOTES) {
        return Err(fault("has curly quotes", "type straight ones"));
    }
    if text.contains(',') && !text.contains(['{', '[']) {
        return Err(fault(
            "has a comma",
            "write a list, as in [\"*.tmp\", \"*.log\"], or [,] for a comma itself",
        ));
    }
    if text.len() > WORD_BYTES_MAX || Patterns::new(List(vec![text.to_owned()])).is_err() {
        return Err(fault(
            "is not a pattern",
            "write it as in \"*.pt\", \"shard-[0-9]*\" or \"*.{jpg,png}\"",
        ));
    }
    Ok(text.to_owned())
}

fn id(text: &str) -> Result<u32, Fault> {
    values::id(text).map_err(|_| {
        Fault::new(format!("{} is not a numeric id", quoted(text)), "write the number that `id NAME` shows")
    })
}

fn tag(text: &str) -> Result<String, Fault> {
    let is_odd = |letter: char| letter == ',' || letter.is_whitespace() || letter.is_control();
    if text.len() > WORD_BYTES_MAX || text.contains(is_odd) || text.contains(CURLY_QUOTES) {
        let suggestion = "write one word, or a list such as [hot, warm] to match any of them";
        return Err(Fault::new(format!("{} is not a tag", quoted(text)), suggestion));
    }
    Ok(text.to_owned())
}

fn idle_seconds(text: &str) -> Result<u64, Fault> {
    let period = Some(units::long_duration(text)?).filter(|period| period.subsec_nanos() == 0);
    period.map(|period| period.as_secs()).filter(|seconds| IDLE_SECONDS.contains(seconds)).ok_or_else(|| {
        Fault::new(format!("{} is out of range", quoted(text)), "write whole seconds, from 1s to 3650d")
    })
}

fn stripe(text: &str) -> Result<Stripe, Fault> {
    Stripe::from_bytes(units::size(text)?).ok_or_else(|| {
        Fault::new(
            format!("{} is not a possible stripe", quoted(text)),
            "write a multiple of 2MiB, from 2MiB to 64GiB, with its unit",
        )
    })
}

fn copies(text: &str) -> Result<u32, Fault> {
    text.parse().ok().filter(|&count| (1..=COPIES_MAX as u32).contains(&count)).ok_or_else(|| {
        Fault::new(format!("{} is not a number of copies", quoted(text)), format!("write 1 to {COPIES_MAX}"))
    })
}
