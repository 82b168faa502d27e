//! PBS-style tables with fixed-width columns. A truncated value ends in `*`.

use std::io::{self, Write};

#[derive(Clone, Copy)]
pub enum TableColumn {
    Left(usize),
    /// A right-aligned column for numbers. Values are never truncated.
    Right(usize),
    /// A column whose values are neither padded nor truncated. The width applies only to the
    /// header's underline.
    Unbounded(usize),
}

impl TableColumn {
    pub fn get_width(self) -> usize {
        let (Self::Left(width) | Self::Right(width) | Self::Unbounded(width)) = self;
        width
    }
}

/// Placeholder for a missing value, since tools parse rows by field position.
pub const MISSING_VALUE: &str = "--";

pub fn format_optional(value: Option<impl ToString>) -> String {
    value.map_or(MISSING_VALUE.into(), |value| value.to_string())
}

/// Writes the column titles and their underlines.
pub fn write_header(
    writer: &mut impl Write,
    columns: &[TableColumn],
    titles: &[&str],
) -> io::Result<()> {
    write_row(writer, columns, titles)?;
    let dashes: Vec<_> = columns.iter().map(|column| "-".repeat(column.get_width())).collect();
    writeln!(writer, "{}", dashes.join(" "))
}

pub fn write_row(
    writer: &mut impl Write,
    columns: &[TableColumn],
    values: &[impl AsRef<str>],
) -> io::Result<()> {
    write_cells(writer, columns, values)?;
    writer.write_all(b"\n")
}

/// Writes a row without a trailing newline.
pub fn write_cells(
    writer: &mut impl Write,
    columns: &[TableColumn],
    values: &[impl AsRef<str>],
) -> io::Result<()> {
    for (index, (column, value)) in columns.iter().zip(values).enumerate() {
        let value = value.as_ref();
        let length = if value.is_ascii() { value.len() } else { value.chars().count() };
        let padding = column.get_width().saturating_sub(length);
        let (left_padding, text, suffix) = match *column {
            TableColumn::Left(width) if length > width => {
                let end = value.char_indices().nth(width - 1).map_or(0, |(end, _)| end);
                (0, &value[..end], "*")
            }
            TableColumn::Left(_) => (0, value, get_spaces(padding)),
            TableColumn::Right(_) => (padding, value, ""),
            TableColumn::Unbounded(_) => (0, value, ""),
        };
        for segment in [get_spaces(left_padding + usize::from(index > 0)), text, suffix] {
            writer.write_all(segment.as_bytes())?;
        }
    }
    Ok(())
}

fn get_spaces(count: usize) -> &'static str {
    const SPACES: &str = "                                        ";
    &SPACES[..count.min(SPACES.len())]
}

/// Formats `size`, rounded up, in the smallest unit whose count is below 10,000 and not a multiple
/// of 1024.
pub fn format_short_size(size: hansa_model::ByteSize) -> String {
    let mut units = ["b", "kb", "mb", "gb", "tb", "pb"].into_iter().enumerate();
    let fits = |&(power, _): &(usize, _)| {
        let count = size.0.div_ceil(1 << (10 * power));
        count < 10_000 && (count == 0 || !count.is_multiple_of(1024))
    };
    let (power, unit) = units.find(fits).unwrap_or((5, "pb"));
    format!("{}{unit}", size.0.div_ceil(1 << (10 * power)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_truncated_by_characters_and_numbers_are_not() {
        let mut writer = Vec::new();
        let columns = [
            TableColumn::Left(4),
            TableColumn::Left(4),
            TableColumn::Right(2),
            TableColumn::Right(3),
        ];
        write_row(&mut writer, &columns, &["výpočet", "běh", "12345", "7"]).unwrap();
        assert_eq!(String::from_utf8(writer).unwrap(), "výp* běh  12345   7\n");
    }

    #[test]
    fn short_size_selects_unit_and_rounds_up() {
        for (size, expected) in
            [("0", "0b"), ("1536mb", "1536mb"), ("4096mb", "4gb"), ("15984mb", "16gb")]
        {
            assert_eq!(format_short_size(size.parse().unwrap()), expected);
        }
        assert_eq!(format_short_size(hansa_model::ByteSize(u64::MAX)), "16384pb");
    }
}
