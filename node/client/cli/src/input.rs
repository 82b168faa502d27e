//! Parses times, and reads files and secrets, given on the command line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use hansa_model::{DurationMs, TimestampMs, ValueError};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};

use crate::output::print_notice;

/// An absolute time, or an offset from now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeArgument {
    Absolute(TimestampMs),
    AfterNow(DurationMs),
    BeforeNow(DurationMs),
}

impl TimeArgument {
    /// Returns the absolute time. `now` is the site's clock, which may differ from this host's.
    pub fn resolve_time(self, now: TimestampMs) -> TimestampMs {
        match self {
            Self::Absolute(time) => time,
            Self::AfterNow(offset) => now + offset,
            Self::BeforeNow(offset) => now - offset,
        }
    }
}

impl FromStr for TimeArgument {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.trim();
        match text.split_at_checked(1) {
            Some(("+", offset)) => return offset.parse().map(Self::AfterNow),
            Some(("-", offset)) => return offset.parse().map(Self::BeforeNow),
            _ if text.eq_ignore_ascii_case("now") => return Ok(Self::AfterNow(DurationMs::ZERO)),
            _ => {}
        }
        let parse_zoned = |_| text.parse::<ZonedDateTime>().map(|zoned| zoned.timestamp());
        let parse_local = |_| TimeZone::system().to_timestamp(text.parse::<civil::DateTime>()?);
        let format_hint = "write it as 2027-03-01T08:00, with an offset if it is not local, or from now, \
                    as +2h or -7d";
        match text.parse::<Timestamp>().or_else(parse_zoned).or_else(parse_local) {
            Ok(instant) => Ok(Self::Absolute(TimestampMs(instant.as_millisecond()))),
            Err(_) => Err(ValueError::new("time", text, format_hint)),
        }
    }
}

/// Opens `path`, or standard input if `path` is `-`.
pub fn open_input(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

pub const TOKEN_VARIABLE: &str = "HANSA_JOIN_TOKEN";
const MAX_TOKEN_BYTES: u64 = 64 << 10;

/// A secret that is not passed on the command line, where any user could read it.
#[derive(clap::Args)]
pub struct TokenSource {
    /// Read the token from FILE, or from standard input if FILE is `-`. It may also be in
    /// HANSA_JOIN_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl TokenSource {
    pub fn read_optional_token(&self) -> Result<Option<String>> {
        match &self.token_file {
            Some(path) => read_token(path).map(Some),
            None => Ok(std::env::var(TOKEN_VARIABLE).ok().map(|token| token.trim().to_owned())),
        }
        .map(|token| token.filter(|token| !token.is_empty()))
    }

    /// Returns the token unless `has_joined`, so that the same command line still works after the
    /// token file is removed.
    pub fn read_unless_joined(&self, directory: &Path, has_joined: bool) -> Result<Option<String>> {
        if !has_joined {
            return self.read_optional_token();
        }
        if self.token_file.as_ref().is_some_and(|file| file.exists() || file == "-") {
            print_notice(format!(
                "The token is ignored: directory {} has already joined a site.",
                directory.display()
            ));
        }
        Ok(None)
    }

    pub fn read_or_prompt(&self) -> Result<String> {
        self.read_optional_token()?.map_or_else(|| read_token(Path::new("-")), Ok)
    }
}

/// Reads the first non-blank line, so that a pasted token needs no end of file.
fn read_token(path: &Path) -> Result<String> {
    let is_stdin = path == Path::new("-");
    if is_stdin && io::stdin().is_terminal() {
        print_notice("Paste the token and press Enter:");
    }
    let source = if is_stdin { "standard input".into() } else { path.display().to_string() };
    let mut token = String::new();
    for line in BufReader::new(open_input(path)?.take(MAX_TOKEN_BYTES)).lines() {
        let line = line.with_context(|| format!("cannot read a token from {source}"))?;
        token = line.trim_start_matches('\u{feff}').trim().to_owned();
        if !token.is_empty() {
            break;
        }
    }
    ensure!(!token.is_empty(), "{source} contains no token");
    Ok(token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_absolute_and_relative_times() {
        let now = TimestampMs::from_secs(1000);
        let local =
            civil::date(2027, 3, 1).at(8, 0, 0, 0).to_zoned_datetime(TimeZone::system()).unwrap();
        for (text, expected_seconds) in [
            ("+90s", 1090),
            ("+2h", 8200),
            ("-1m", 940),
            ("Now", 1000),
            ("1970-01-01T02:00:10+01:00", 3610),
            ("1970-01-01 00:01Z", 60),
            ("2027-03-01 08:00", local.timestamp().as_second()),
            ("2027-03-01T08:00:00", local.timestamp().as_second()),
        ] {
            assert_eq!(
                text.parse::<TimeArgument>().unwrap().resolve_time(now).as_secs(),
                expected_seconds,
                "{text}"
            );
        }
        for invalid in ["", "+", "soon", "2027-13-01", "+2x", "é"] {
            assert!(invalid.parse::<TimeArgument>().is_err(), "{invalid}");
        }
    }

    #[test]
    fn read_token_ignores_bom_and_whitespace() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}\r\n  secret\t\r\n\r\n").unwrap();
        assert_eq!(read_token(file.path()).unwrap(), "secret");
        std::fs::write(&file, "\n").unwrap();
        assert!(read_token(file.path()).unwrap_err().to_string().contains("contains no token"));
    }
}
