//! Table and JSON output. All human-readable text passes through [`escape_control_characters`].

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

use anyhow::Result;
use hansa_views::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;
use tabwriter::TabWriter;

#[derive(Clone, Copy, clap::Args)]
pub struct FormatOptions {
    /// Print JSON: times in RFC 3339, durations in seconds, sizes in bytes
    #[arg(long)]
    pub json: bool,
}

/// A type that can be printed as one row of a table.
pub trait TableRow {
    const COLUMNS: &[&str];
    fn format_cells(&self) -> Vec<String>;
}

impl FormatOptions {
    /// Converts `views` to their public type `T` and prints them as a table or as JSON.
    pub fn print_list<T: TableRow + Serialize>(self, views: Vec<impl Into<T>>) -> Result<()> {
        let items: Vec<T> = views.into_iter().map(Into::into).collect();
        if self.json { print_json(&items) } else { print_table(&items) }
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    let mut writer = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut writer, value)?;
    writeln!(writer)?;
    Ok(writer.flush()?)
}

pub fn print_table<T: TableRow>(items: &[T]) -> Result<()> {
    let header = T::COLUMNS.iter().map(|column| column.to_uppercase()).collect();
    print_line(format_table([header].into_iter().chain(items.iter().map(T::format_cells))))
}

/// Formats one `name value` line for each field that has a value.
pub fn format_fields(fields: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    format_table(fields.into_iter().filter_map(|(name, value)| Some(vec![name.to_owned(), value?])))
}

pub fn format_table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = TabWriter::new(Vec::new()).minwidth(0);
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| escape_control_characters(cell, &[])).collect();
        // Writing to a `Vec` cannot fail.
        _ = writeln!(table, "{}", cells.join("\t"));
    }
    let aligned = table.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&aligned).lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

pub fn print_line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape_control_characters(&text.to_string(), &['\n', '\t']))?)
}

/// Returns a writer for file content on standard output: unmodified for a pipe, sanitized for a
/// terminal.
pub fn open_sanitized_stdout() -> Box<dyn Write> {
    let writer = io::stdout().lock();
    if writer.is_terminal() {
        Box::new(TerminalSanitizer { writer, previous_byte: 0 })
    } else {
        Box::new(writer)
    }
}

/// Prints `text` to standard error, so that it is not mixed into piped output.
pub fn print_notice(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", escape_control_characters(&text.to_string(), &['\n', '\t']));
}

/// Escapes control characters and bidirectional overrides, except those in `allowed`.
fn escape_control_characters(text: &str, allowed: &[char]) -> String {
    let is_bidi_control = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if (c.is_control() || is_bidi_control(c)) && !allowed.contains(&c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Replaces control characters in a byte stream written to a terminal, regardless of write
/// boundaries.
struct TerminalSanitizer<W> {
    writer: W,
    previous_byte: u8,
}

impl<W: Write> Write for TerminalSanitizer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut escaped = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            match (std::mem::replace(&mut self.previous_byte, byte), byte) {
                (_, b'\n' | b'\t' | b'\r') => escaped.push(byte),
                (_, ..0x20 | 0x7f) => escaped.extend([b'^', byte ^ 0x40]),
                // The first byte of this C1 control is already written, so complete it as a middle
                // dot.
                (0xc2, 0x80..0xa0) => escaped.push(0xb7),
                _ => escaped.push(byte),
            }
        }
        self.writer.write_all(&escaped).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

pub fn format_optional(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn format_local_time(timestamp: Timestamp) -> String {
    timestamp.0.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string()
}

/// Quotes `path` as one shell argument.
pub fn quote_for_shell(path: impl AsRef<Path>) -> Result<String> {
    Ok(shlex::try_quote(&path.as_ref().to_string_lossy())?.into_owned())
}

pub fn format_bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string()
}

/// Returns the JSON name of an enum variant, with spaces instead of underscores.
pub fn format_variant(variant: impl Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().replace('_', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_cell_escapes_control_characters_and_newlines() {
        let cell = "a\x1b[2J\u{9b}\n\u{202e}é".to_owned();
        assert_eq!(format_table([vec![cell, "b".into()]]), r"a\u{1b}[2J\u{9b}\n\u{202e}é  b");
    }

    #[test]
    fn sanitizer_output_is_independent_of_write_boundaries() {
        let text = "é\x1b[0m\u{9b}1m\t©\n".as_bytes();
        for split_index in 0..text.len() {
            let mut sanitizer = TerminalSanitizer { writer: Vec::new(), previous_byte: 0 };
            sanitizer.write_all(&text[..split_index]).unwrap();
            sanitizer.write_all(&text[split_index..]).unwrap();
            assert_eq!(String::from_utf8(sanitizer.writer).unwrap(), "é^[[0m·1m\t©\n");
        }
    }
}
