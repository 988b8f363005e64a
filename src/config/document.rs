//! YAML as a tree that remembers its lines, and the ways to take it apart.
//!
//! Derived structs would be shorter, but they cannot tell an empty key from an absent one, or say
//! which section a stray key belongs in.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Error, MessageFormatter, Spanned, UserMessageFormatter};

use super::error::{Fault, nearest, quoted};

/// The deepest nesting that is read, as the tree is built by recursion. A valid file is five levels deep.
const DEPTH_MAX: usize = 10;
const QUOTE_IPV6: &str = "put an IPv6 address in quotes, as in \"[::1]:2049\"";

enum Value {
    Empty,
    Text(String),
    /// A number with a fraction. No key takes one, and its spelling is lost: `1.10` arrives as 1.1.
    Fraction(f64),
    List(Vec<Spanned<Value>>),
    Map(Vec<(Spanned<String>, Spanned<Value>)>),
}

pub struct Document(Spanned<Value>);

/// A value, with the name of the key that holds it.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    key: &'a str,
    pub line: u64,
    value: &'a Value,
}

/// The keys of one kind of section.
pub struct Keys {
    /// The words that complete "this key belongs ...".
    pub place: &'static str,
    pub known: &'static [&'static str],
    /// What other programs call a setting, and what to write here.
    pub foreign: &'static [(&'static str, &'static str)],
}

/// A map whose keys have all been recognized.
pub struct Section<'a> {
    node: Node<'a>,
    entries: Vec<Node<'a>>,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        check_pasting(text)?;
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_depth: DEPTH_MAX },
            // So that a node called `no` or `007` keeps its name.
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            with_snippet: false,
        };
        serde_saphyr::from_str_with_options(text, options)
            .map(Self)
            .map_err(|error| syntax_fault(text, &error))
    }

    pub fn root(&self) -> Node<'_> {
        Node { key: "the file", line: self.0.referenced.line().max(1), value: &self.0.value }
    }
}

/// Refuses what pasting from a web page leaves behind. The parser would blame another line, or take it for text.
fn check_pasting(text: &str) -> Result<(), Fault> {
    for (number, line) in (1..).zip(text.lines()) {
        let content = line.split('#').next().unwrap_or_default();
        let (cause, suggestion) = if content.starts_with("```") {
            ("a Markdown fence", "remove it, and its twin at the end")
        } else if content.contains('\u{a0}') {
            ("a no-break space (U+00A0)", "type a plain space in its place")
        } else {
            continue;
        };
        return Err(Fault::new(format!("the line has {cause}"), suggestion).at(number));
    }
    Ok(())
}

fn syntax_fault(text: &str, error: &Error) -> Fault {
    let mut line = error.location().map_or(0, |location| location.line());
    let source = text.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default();
    let fault = match error.original_error() {
        Error::DuplicateMappingKey { key, .. } => Fault::new(
            format!("duplicate key {}", quoted(key.as_deref().unwrap_or_default())),
            "keep one of the two; a list holds several values, as in [a, b]",
        ),
        Error::MultipleDocuments { .. } => {
            Fault::new("the file holds more than one YAML document", "give each node a file of its own")
        }
        other => {
            let message = UserMessageFormatter.format_message(other);
            let suggestion = if message.split(' ').any(|word| word.starts_with("tab")) {
                // The parser points at the value before the tab.
                let mut onward = (1..).zip(text.lines()).skip_while(|(number, _)| *number < line);
                line = onward.find(|(_, text)| text.contains('\t')).map_or(line, |(number, _)| number);
                "indent with spaces, not tabs"
            } else if source.contains("::") {
                QUOTE_IPV6
            } else if source.contains('*') && source.contains("name") {
                "YAML reserves `*`; put the pattern in quotes"
            } else if source.contains('*') {
                "YAML reserves `*`; write 0.0.0.0/0 to mean every client"
            } else {
                "check the indentation, brackets and quotes, and the space after each colon, here and just above"
            };
            Fault::new(format!("not valid YAML: {}", message.replace(char::is_control, " ")), suggestion)
        }
    };
    fault.at(line)
}

impl<'a> Node<'a> {
    pub fn fault(self, cause: impl Into<String>, suggestion: impl Into<String>) -> Fault {
        Fault::new(cause, suggestion).under(self.key).at(self.line)
    }

    pub fn key(self) -> &'a str {
        self.key
    }

    /// Parses a single value with `parser`.
    pub fn parse<T>(self, parser: impl FnOnce(&str) -> Result<T, Fault>) -> Result<T, Fault> {
        match self.value {
            Value::Text(text) if !text.trim().is_empty() => {
                parser(text.trim()).map_err(|fault| fault.under(self.key).at(self.line))
            }
            Value::Text(_) | Value::Empty => Err(self.fault("no value", "give it one, or remove it")),
            Value::Fraction(number) => Err(self.fault(
                format!("the number {number} makes no sense here"),
                "add its unit, or put it in quotes if it is text",
            )),
            Value::List(_) => Err(self
                .fault("expected one value, found a list", format!("remove the brackets, or {QUOTE_IPV6}"))),
            Value::Map(_) => Err(self.fault(
                "expected a value, found keys",
                "check the indentation, and put a value that ends in a colon in quotes",
            )),
        }
    }

    /// The items of a list. Anything else counts as a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.value {
            Value::Empty => Vec::new(),
            Value::List(items) => items
                .iter()
                .map(|item| Self { key: self.key, line: item.referenced.line(), value: &item.value })
                .collect(),
            _ => vec![self],
        }
    }

    /// The items of a list that must not be empty, as [`Self::items`] reads them.
    pub fn some_items(self, suggestion: &str) -> Result<Vec<Self>, Fault> {
        Some(self.items())
            .filter(|items| !items.is_empty())
            .ok_or_else(|| self.fault("the list is empty", suggestion))
    }

    /// The entries of a map whose keys are the user's own. Check a key before any fault repeats it.
    pub fn named_items(self, example: &str) -> Result<Vec<Self>, Fault> {
        let entry = |(key, value): &'a (Spanned<String>, Spanned<Value>)| Self {
            key: &key.value,
            line: key.referenced.line(),
            value: &value.value,
        };
        match self.value {
            Value::Empty => Ok(Vec::new()),
            Value::Map(pairs) => Ok(pairs.iter().map(entry).collect()),
            _ => {
                Err(self.fault("expected names with their settings", format!("write each as in `{example}`")))
            }
        }
    }

    /// Reads a map with the given `keys`. `others` serve to tell where a stray key belongs.
    pub fn section(self, keys: &Keys, others: &[&Keys]) -> Result<Section<'a>, Fault> {
        let Value::Map(pairs) = self.value else {
            let known = keys.known.join(", ");
            return Err(match self.value {
                Value::Empty => self.fault("it is empty", format!("the keys that go here are {known}")),
                _ => self.fault(
                    "expected `key: value` pairs",
                    format!("write a space after each colon; the keys are {known}"),
                ),
            });
        };
        let entries = pairs.iter().map(|(key, value)| {
            let line = key.referenced.line();
            keys.check(&key.value, others).map_err(|fault| fault.at(line))?;
            Ok(Self { key: &key.value, line, value: &value.value })
        });
        Ok(Section { node: self, entries: entries.collect::<Result<_, Fault>>()? })
    }
}

impl Keys {
    fn check(&self, key: &str, others: &[&Self]) -> Result<(), Fault> {
        if self.known.contains(&key) {
            return Ok(());
        }
        let homes: Vec<_> =
            others.iter().filter(|other| other.known.contains(&key)).map(|other| other.place).collect();
        let suggestion = if let Some((_, ours)) = self.foreign.iter().find(|(theirs, _)| *theirs == key) {
            format!("did you mean `{ours}`?")
        } else if !homes.is_empty() {
            format!("it belongs {}; check its indentation", homes.join(" or "))
        } else if key.contains([':', '=']) {
            "write a colon and a space between a key and its value".to_owned()
        } else if let Some(near) = nearest(key, self.known.iter().copied()) {
            format!("did you mean `{near}`?")
        } else {
            format!("the keys here are {}", self.known.join(", "))
        };
        Err(Fault::new(format!("unknown key {} {}", quoted(key), self.place), suggestion))
    }
}

impl<'a> Section<'a> {
    pub fn get(&self, key: &str) -> Option<Node<'a>> {
        self.entries.iter().find(|entry| entry.key == key).copied()
    }

    pub fn require(&self, key: &str, example: &str) -> Result<Node<'a>, Fault> {
        self.get(key).ok_or_else(|| {
            self.node.fault(format!("the key {key:?} is missing"), format!("add `{key}: {example}`"))
        })
    }

    pub fn optional<T>(
        &self,
        key: &str,
        parser: impl FnOnce(&str) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.get(key).map(|node| node.parse(parser)).transpose()
    }

    /// The line of a key, or of the section if the key is left to its default.
    pub fn line_of(&self, key: &str) -> u64 {
        self.get(key).unwrap_or(self.node).line
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text, a number of up to 64 bits, a list or a map")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Empty)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Text(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Text(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Text(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Fraction(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| pairs.next_entry().transpose()).collect::<Result<_, _>>().map(Value::Map)
    }
}
