//! Text for terminals.

use std::io::{self, Write};

use anyhow::Context;
use serde::Serialize;

/// Prints to standard output. A reader that has gone, as `head` does, is no failure.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints a report that the command has made itself.
pub fn print_report<R: Serialize>(
    report: &R,
    json: bool,
    render: impl FnOnce(&R) -> String,
) -> anyhow::Result<()> {
    print(&if json { serde_json::to_string(report)? + "\n" } else { render(report) })
}

/// Escapes whatever a terminal would act on instead of showing.
pub fn plain(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Quotes `text` as one word for a shell.
pub fn quoted(text: &str) -> String {
    let is_plain =
        text.chars().all(|character| character.is_ascii_alphanumeric() || "/:._-".contains(character));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Writes a size in binary units, with one decimal unless the number is whole.
pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog(1024);
    let (unit_bytes, unit) = (1024u64.pow(power), UNITS[power as usize]);
    if bytes.is_multiple_of(unit_bytes) {
        return format!("{} {unit}", bytes / unit_bytes);
    }
    format!("{:.1} {unit}", bytes as f64 / unit_bytes as f64)
}

/// The name of an enum's variant.
pub fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

/// Lines up the columns of `rows`, and makes each cell [`plain`].
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| plain(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut text = String::new();
    for row in rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(widths) {
            line.extend(cell.chars().chain(std::iter::repeat(' ')).take(width + 2));
        }
        text.extend([line.trim_end(), "\n"]);
    }
    text
}

/// A [`table`] with a heading.
pub fn headed<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table([heading.map(String::from)].into_iter().chain(rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let shown = [0, 1023, 1024, 1536, 64 << 20, u64::MAX].map(size);
        assert_eq!(shown, ["0 B", "1023 B", "1 KiB", "1.5 KiB", "64 MiB", "16.0 EiB"]);
    }

    #[test]
    fn control_characters_are_shown_and_the_rest_is_kept() {
        assert_eq!(plain("a\x1b[2J\n\u{202e}\"é\"\\"), r#"a\u{1b}[2J\n\u{202e}"é"\"#);
    }
}
