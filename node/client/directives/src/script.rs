//! Normalizes a script's encoding and line endings for parsing and execution.

use std::borrow::Cow;

use hansa_model::limits::MAX_SCRIPT_BYTES;
use hansa_model::{ByteSize, Program, RequestError};

use crate::ErrorKind;

/// One script line, for use in error and warning messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub number: usize,
    pub text: String,
}

impl SourceLine {
    pub(crate) fn new(number: usize, text: &str) -> Self {
        let truncated = text.trim().chars().take(200);
        Self { number, text: truncated.map(|c| if c.is_control() { ' ' } else { c }).collect() }
    }

    pub(crate) fn format_warning(&self, message: impl std::fmt::Display) -> String {
        format!("line {}: {message}", self.number)
    }
}

#[derive(Default)]
pub(crate) struct JobScript {
    /// The script without a byte-order mark and with line endings converted for the shell.
    bytes: Vec<u8>,
    /// Offset at which a binary payload begins, as in a self-extracting script, or the length of
    /// `bytes` if there is none.
    text_end: usize,
}

impl JobScript {
    pub fn new(contents: &[u8]) -> Result<Self, ErrorKind> {
        if contents.len() > MAX_SCRIPT_BYTES {
            return Err(RequestError::from_exceeded_limit(
                "the script",
                ByteSize(MAX_SCRIPT_BYTES as u64),
            )
            .into());
        }
        if contents.starts_with(b"\xff\xfe") || contents.starts_with(b"\xfe\xff") {
            return Err(ErrorKind::Input("the script is saved as UTF-16: save it as UTF-8".into()));
        }
        let contents = contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(contents);
        let (text, payload) = contents.split_at(find_text_length(contents)?);
        if text.is_empty() && !payload.is_empty() {
            return Err(ErrorKind::Input(
                "the script is not text: write -- before a program".into(),
            ));
        }
        let mut bytes = normalize_line_endings(text);
        let text_end = bytes.len();
        bytes.extend(payload);
        Ok(Self { bytes, text_end })
    }

    /// Returns the lines of the text part with their 1-based numbers.
    pub fn iter_lines(&self) -> impl Iterator<Item = (usize, Cow<'_, str>)> {
        let lines = self.bytes[..self.text_end].split(|&byte| byte == b'\n');
        (1..).zip(
            lines.map(|line| String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(line))),
        )
    }

    pub fn is_blank(&self) -> bool {
        self.bytes.trim_ascii().is_empty()
    }

    pub fn get_size(&self) -> usize {
        self.bytes.len()
    }

    pub fn to_program(&self) -> Program {
        Program::Script { text: self.bytes.clone().into(), arguments: Vec::new() }
    }
}

/// Returns the length of the text part, which ends before the first line that contains binary data.
/// A NUL in a directive or comment is an error, because it would hide the directives below it.
fn find_text_length(contents: &[u8]) -> Result<usize, ErrorKind> {
    let mut length = 0;
    for (number, line) in (1..).zip(contents.split_inclusive(|&byte| byte == b'\n')) {
        let has_control_characters = line.iter().any(|byte| matches!(byte, 0..=6 | 0x1f));
        match (line.contains(&0), has_control_characters && str::from_utf8(line).is_err()) {
            (false, false) => length += line.len(),
            (true, false) if line.starts_with(b"#") => {
                return Err(ErrorKind::Input(format!(
                    "line {number} of the script holds a NUL byte"
                )));
            }
            _ => break,
        }
    }
    Ok(length)
}

/// Converts line endings to LF. The first line and the leading comments determine the file's
/// convention. If they end in plain LF, later carriage returns are data and are kept.
fn normalize_line_endings(text: &[u8]) -> Vec<u8> {
    if !text.contains(&b'\n') && text.starts_with(b"#") {
        return text.iter().map(|&byte| if byte == b'\r' { b'\n' } else { byte }).collect();
    }
    let lines = || text.split_inclusive(|&byte| byte == b'\n');
    let comments = lines().take_while(|line| matches!(line.trim_ascii(), [] | [b'#', ..]));
    if !lines().take(1).chain(comments).any(|line| line.ends_with(b"\r\n")) {
        return text.to_vec();
    }
    let mut bytes = Vec::with_capacity(text.len());
    for line in lines() {
        let (body, end) = line.split_at(line.len() - usize::from(line.ends_with(b"\n")));
        bytes.extend(body.strip_suffix(b"\r").unwrap_or(body));
        bytes.extend(end);
    }
    bytes
}
