//! What is wrong with a configuration, where, and how to mend it.

use std::fmt;
use std::path::{Path, PathBuf};

/// The most characters of a user's text that a message repeats.
const QUOTED_CHARACTERS_MAX: usize = 200;

#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", .file.to_string_lossy().escape_debug())]
pub struct ConfigError {
    file: PathBuf,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub struct Fault {
    line: Option<u64>,
    cause: String,
    suggestion: String,
}

impl Fault {
    pub(super) fn new(cause: impl Into<String>, suggestion: impl Into<String>) -> Self {
        Self { line: None, cause: cause.into(), suggestion: suggestion.into() }
    }

    /// Gives the fault its line. Lines count from 1, and the parser gives 0 where it knows none.
    pub(super) fn at(self, line: u64) -> Self {
        Self { line: (line > 0).then_some(line), ..self }
    }

    pub(super) fn under(self, key: &str) -> Self {
        Self { cause: format!("{key}: {}", self.cause), ..self }
    }

    pub(super) fn in_file(self, file: &Path) -> ConfigError {
        ConfigError { file: file.to_owned(), fault: self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(out, "line {line}: ")?;
        }
        write!(out, "{}\n  help: {}", self.cause, self.suggestion)
    }
}

/// Quotes a user's text, escaped and truncated so that it is safe for a terminal.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARACTERS_MAX) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The choice that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const LIKENESS_MIN: f64 = 0.8;
    let word = word.to_lowercase();
    choices
        .into_iter()
        .map(|choice| (strsim::jaro_winkler(&word, choice), choice))
        .filter(|(likeness, _)| *likeness >= LIKENESS_MIN)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, choice)| choice)
}
