//! The keys under `mds.policies` and `mds.buckets`.

use std::collections::BTreeMap;

use super::document::{Keys, Node, Section};
use super::error::{Fault, quoted};
use super::schema::SECTIONS;
use super::values;
use crate::control::Bucket;
use crate::layout::{COPIES_MAX, Destination, Rule, Stripe, Tier};

pub type Buckets = BTreeMap<Tier, Bucket>;

const BUCKETS_MAX: usize = 64;

pub const POLICY: Keys = Keys {
    place: "in a policy",
    known: &["path", "stripe", "copies", "min_copies", "tier", "cache", "write"],
    unsupported: &["idle_for", "tag"],
    foreign: &[("replicas", "copies"), ("bucket", "tier")],
};
pub const BUCKET: Keys = Keys {
    place: "in a bucket",
    known: &["url", "endpoint"],
    unsupported: &[],
    foreign: &[("endpoint_url", "endpoint")],
};

pub fn read_buckets(mds: &Section) -> Result<Buckets, Fault> {
    let mut buckets = Buckets::new();
    let example = "archive: {url: \"s3://bucket/prefix\"}";
    for node in mds.get("buckets").map(|node| node.named_items(example)).transpose()?.unwrap_or_default() {
        let name = values::tier(node.key()).map_err(|fault| fault.under("buckets").at(node.line))?;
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
        buckets.insert(name, Bucket { url, endpoint: section.optional("endpoint", endpoint)? });
    }
    Ok(buckets)
}

/// A URL may hold keys, so no message repeats it.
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
    let is_server = |url: &reqwest::Url| {
        ["http", "https"].contains(&url.scheme()) && url.query().or(url.fragment()).is_none()
    };
    let url = reqwest::Url::parse(text).ok().filter(is_server).ok_or_else(|| {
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

fn keys_in_url() -> Fault {
    Fault::new("keys do not go in the URL", "give the servers AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

pub fn read_rules(mds: &Section, buckets: &Buckets) -> Result<Vec<Rule>, Fault> {
    let rules = mds.get("policies").map(Node::items).unwrap_or_default();
    rules.into_iter().map(|node| read_rule(node, buckets)).collect()
}

fn read_rule(node: Node, buckets: &Buckets) -> Result<Rule, Fault> {
    let section = node.section(&POLICY, SECTIONS)?;
    let (min_copies, copies) = (section.optional("min_copies", copies)?, section.optional("copies", copies)?);
    if copies.is_some() && min_copies > copies {
        let fault = Fault::new("`min_copies` is above `copies`", "lower the one, or raise the other");
        return Err(fault.at(section.line_of("min_copies")));
    }
    let destination = |tier| match buckets.contains_key(&tier) {
        true => Destination::Bucket(tier),
        false => Destination::Drives(tier),
    };
    Ok(Rule {
        stripe: section.optional("stripe", stripe)?,
        path: section.require("path", "/")?.parse(values::namespace_path)?,
        copies,
        min_copies,
        destination: section.optional("tier", values::tier)?.map(destination),
        cache: section.optional("cache", |text| tier_of_drives(text, buckets))?,
        writes_locally: section
            .optional("write", |text| values::choice(text, &[("local", true), ("durable", false)]))?,
    })
}

pub fn tier_of_drives(text: &str, buckets: &Buckets) -> Result<Tier, Fault> {
    Some(values::tier(text)?).filter(|tier| !buckets.contains_key(tier)).ok_or_else(|| {
        Fault::new(format!("{} is a bucket", quoted(text)), "name a tier of data servers, such as gpu")
    })
}

fn stripe(text: &str) -> Result<Stripe, Fault> {
    Stripe::from_bytes(values::size(text)?).ok_or_else(|| {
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
