//! The fields of a report as `tests/fixtures/names.txt` lists them.

use std::collections::BTreeSet;

use serde_json::Value;

pub const PINNED: &str = "tests/fixtures/names.txt";
/// The prefix of the fields of `doctor`. That needs a mount, so they are checked beside its report.
pub const DOCTOR: &str = "json doctor ";

pub type Names = BTreeSet<String>;

pub fn add_fields(names: &mut Names, place: &str, value: &Value) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_fields(names, &format!("{place}[]"), item)),
        // Its keys are addresses.
        Value::Object(_) if place.ends_with(".hosts") => {}
        Value::Object(fields) => fields.iter().for_each(|(name, field)| {
            names.insert(format!("{place}.{name}"));
            add_fields(names, &format!("{place}.{name}"), field);
        }),
        _ => {}
    }
}
