//! Writes the attributes of a sequence of objects as text, as JSON, or as one delimited line each.

use std::io::{self, Write};

use hansa_client::Client;
use hansa_directives::getopt::ParsedArguments;

use crate::attributes::{AttributeValue, Attributes};
use crate::{CommandError, PBS_VERSION};

/// The kind of object that is listed.
#[derive(Clone, Copy)]
pub struct ObjectKind {
    /// The prefix of each object's name in text output.
    pub label: &'static str,
    /// The key of the collection in JSON output.
    pub key: &'static str,
    pub indent: &'static str,
}

pub enum OutputFormat {
    Text { wrap: bool },
    Json,
    Delimited(String),
}

impl OutputFormat {
    /// Parses the `-F` and `-D` options.
    pub fn from_arguments(arguments: &ParsedArguments, wrap: bool) -> Result<Self, CommandError> {
        match arguments.get_value('F').map(str::to_ascii_lowercase).as_deref() {
            None => Ok(Self::Text { wrap }),
            Some("json") => Ok(Self::Json),
            Some("dsv") => Ok(Self::Delimited(
                arguments
                    .get_value('D')
                    .filter(|delimiter| !delimiter.is_empty())
                    .unwrap_or("|")
                    .into(),
            )),
            Some(other) => Err(CommandError::from_usage_message(format!(
                "illegal -F value {other:?}: expected json or dsv"
            ))),
        }
    }
}

/// Writes objects incrementally, so that memory use does not depend on their number.
pub struct AttributeWriter {
    kind: ObjectKind,
    format: OutputFormat,
    is_empty: bool,
}

/// Long values wrap before column 80 and continue after a tab.
const FIRST_LINE_WIDTH: usize = 78;
const CONTINUATION_LINE_WIDTH: usize = 70;

impl AttributeWriter {
    pub fn begin_output(
        kind: ObjectKind,
        format: OutputFormat,
        client: &mut Client,
        writer: &mut impl Write,
    ) -> Result<Self, CommandError> {
        if matches!(format, OutputFormat::Json) {
            let mut header = Attributes::default();
            let server = client.get_server_info()?;
            header.add_number("timestamp", server.now.as_secs());
            header.add_text("pbs_version", PBS_VERSION);
            header.add_text("pbs_server", server.site);
            writer.write_all(b"{")?;
            write_json_members(writer, &header, 1)?;
        }
        Ok(Self { kind, format, is_empty: true })
    }

    pub fn write_object(
        &mut self,
        writer: &mut impl Write,
        name: &str,
        attributes: &Attributes,
    ) -> io::Result<()> {
        let ObjectKind { label, key, indent } = self.kind;
        let is_first = std::mem::take(&mut self.is_empty);
        match &self.format {
            OutputFormat::Text { wrap } => {
                writeln!(writer, "{label}{name}")?;
                for (name, value) in attributes.iter_flattened() {
                    let line = format!("{indent}{name} = {value}");
                    let value_offset = indent.len() + name.len() + " = ".len();
                    write_wrapped(
                        writer,
                        &line,
                        if *wrap { FIRST_LINE_WIDTH.max(value_offset + 1) } else { usize::MAX },
                    )?;
                }
                writeln!(writer)
            }
            OutputFormat::Json => {
                if is_first {
                    write!(writer, ",\n    \"{key}\":{{")?
                } else {
                    writer.write_all(b",")?
                }
                write_json_key(writer, name, 2)?;
                write_json_object(writer, attributes, 2)
            }
            OutputFormat::Delimited(delimiter) => {
                write!(writer, "{}{name}", if label.is_empty() { "Name=" } else { label })?;
                for (name, value) in attributes.iter_flattened() {
                    write!(
                        writer,
                        "{delimiter}{name}={}",
                        value.replace(delimiter, &format!("\\{delimiter}"))
                    )?;
                }
                writeln!(writer)
            }
        }
    }

    pub fn finish_output(self, writer: &mut impl Write) -> io::Result<()> {
        match self.format {
            OutputFormat::Json if self.is_empty => writer.write_all(b"\n}\n"),
            OutputFormat::Json => writer.write_all(b"\n    }\n}\n"),
            OutputFormat::Text { .. } | OutputFormat::Delimited(_) => Ok(()),
        }
    }
}

fn write_wrapped(writer: &mut impl Write, mut line: &str, mut width: usize) -> io::Result<()> {
    while line.len() > width {
        let (head, rest) = line.split_at(line.floor_char_boundary(width));
        write!(writer, "{head}\n\t")?;
        (line, width) = (rest, CONTINUATION_LINE_WIDTH);
    }
    writeln!(writer, "{line}")
}

/// Writes an object with OpenPBS's exact layout, since scripts also search the output with `grep`.
fn write_json_object(
    writer: &mut impl Write,
    attributes: &Attributes,
    depth: usize,
) -> io::Result<()> {
    writer.write_all(b"{")?;
    write_json_members(writer, attributes, depth + 1)?;
    write!(writer, "\n{:1$}}}", "", 4 * depth)
}

fn write_json_members(
    writer: &mut impl Write,
    attributes: &Attributes,
    depth: usize,
) -> io::Result<()> {
    for (index, (name, value)) in attributes.0.iter().enumerate() {
        writer.write_all(if index == 0 { b"" } else { b"," })?;
        write_json_key(writer, name, depth)?;
        match value {
            AttributeValue::Text(text) => serde_json::to_writer(&mut *writer, text)?,
            AttributeValue::Number(number) => write!(writer, "{number}")?,
            AttributeValue::List(items) => serde_json::to_writer(&mut *writer, items)?,
            AttributeValue::Group(members) | AttributeValue::Variables(members) => {
                write_json_object(writer, members, depth)?
            }
        }
    }
    Ok(())
}

fn write_json_key(writer: &mut impl Write, name: &str, depth: usize) -> io::Result<()> {
    write!(writer, "\n{:1$}", "", 4 * depth)?;
    serde_json::to_writer(&mut *writer, name)?;
    writer.write_all(b":")
}

#[cfg(test)]
mod tests {
    use hansa_property::check_property;

    use super::*;

    const JOB_KIND: ObjectKind = ObjectKind { label: "Job Id: ", key: "Jobs", indent: "    " };

    /// Formats one job whose only variable is `V=value`.
    fn format_job(format: OutputFormat, value: &str) -> String {
        let (mut job, mut variables) = (Attributes::default(), Attributes::default());
        variables.add_text("V", value);
        job.push("Variable_List", AttributeValue::Variables(variables));
        let (mut attribute_writer, mut writer) =
            (AttributeWriter { kind: JOB_KIND, format, is_empty: true }, Vec::new());
        attribute_writer.write_object(&mut writer, "1.brno", &job).unwrap();
        attribute_writer.finish_output(&mut writer).unwrap();
        String::from_utf8(writer).unwrap()
    }

    #[test]
    fn newline_and_delimiter_in_value_are_escaped() {
        let value = "x\n    job_state = F|a,b";
        assert_eq!(
            format_job(OutputFormat::Text { wrap: true }, value),
            "Job Id: 1.brno\n    Variable_List = V=x\\n    job_state = F|a\\,b\n\n"
        );
        assert_eq!(
            format_job(OutputFormat::Delimited("|".into()), value),
            "Job Id: 1.brno|Variable_List=V=x\\n    job_state = F\\|a\\,b\n"
        );
    }

    #[test]
    fn random_values_round_trip_through_json_and_wrapped_text() {
        check_property(300, "[a0 ,=\"\\\\\n\t\u{1}é€]{0,299}", |value| {
            let document = format!("{{\"timestamp\":0{}", format_job(OutputFormat::Json, &value));
            let document: serde_json::Value = serde_json::from_str(&document).unwrap();
            assert_eq!(document["Jobs"]["1.brno"]["Variable_List"]["V"], value);

            let wrapped = format_job(OutputFormat::Text { wrap: true }, &value);
            assert!(wrapped.lines().all(|line| line.replace('\t', "        ").len() < 80));
            assert_eq!(
                wrapped.replace("\n\t", ""),
                format_job(OutputFormat::Text { wrap: false }, &value)
            );
        });
    }
}
