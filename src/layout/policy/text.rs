//! A rule as the configuration file would have it.

use std::fmt::{self, Debug};

use super::Rule;
use crate::Destination;

/// Writes a number in the largest unit that divides it. Each unit comes with how many of it make the next.
fn in_units(mut number: u64, units: &[(&str, u64)], largest: &str) -> String {
    for &(unit, step) in units {
        if number == 0 || !number.is_multiple_of(step) {
            return format!("{number}{unit}");
        }
        number /= step;
    }
    format!("{number}{largest}")
}

fn size(bytes: u64) -> String {
    in_units(bytes, &[("B", 1024), ("KiB", 1024), ("MiB", 1024), ("GiB", 1024)], "TiB")
}

fn period(seconds: u64) -> String {
    in_units(seconds, &[("s", 60), ("m", 60), ("h", 24)], "d")
}

fn choices(items: &[impl Debug]) -> Option<String> {
    match items {
        [] => None,
        [one] => Some(format!("{one:?}")),
        _ => Some(format!("{items:?}")),
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, filter, .. } = self;
        let tier = self.destination.as_ref().and_then(|destination| match destination {
            Destination::Unset => None,
            Destination::Drives(tier) | Destination::Bucket(tier) => Some(tier.0.clone()),
        });
        let pairs = [
            ("path", (!path.names().is_empty() || filter.is_empty()).then(|| path.to_string())),
            ("name", choices(filter.names.texts())),
            ("min_size", filter.min_size.map(size)),
            ("max_size", filter.max_size.map(size)),
            ("owner", choices(&filter.owners)),
            ("group", choices(&filter.groups)),
            ("tag", choices(&filter.tags)),
            ("idle_for", filter.idle_seconds.map(period)),
            ("stripe", self.stripe.map(|stripe| size(stripe.bytes()))),
            ("copies", self.copies.map(|count| count.to_string())),
            ("min_copies", self.min_copies.map(|count| count.to_string())),
            ("write", self.writes_locally.map(|is_local| if is_local { "local" } else { "durable" }.into())),
            ("tier", tier),
            ("cache", self.cache.clone().map(|cache| cache.map_or("none".into(), |tier| tier.0))),
        ];
        let pairs = pairs.into_iter().filter_map(|(key, value)| Some(format!("{key}: {}", value?)));
        write!(out, "{{{}}}", pairs.collect::<Vec<_>>().join(", "))
    }
}
