//! Parses POSIX single-letter options: `-hV`, `-N name`, `-lwalltime=60`.

use crate::ErrorKind;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ParsedArguments {
    /// Options in command-line order. An option without a value has an empty string.
    pub flags: Vec<(char, String)>,
    pub operands: Vec<String>,
    /// The arguments after `--`.
    pub trailing: Option<Vec<String>>,
}

/// Parses `args`. `optstring` lists the option letters, with a colon after each that takes a value.
/// Options may follow operands unless `optstring` starts with `+`.
pub fn parse_arguments(args: &[String], optstring: &str) -> Result<ParsedArguments, ErrorKind> {
    let mut parsed = ParsedArguments::default();
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        let mut group = match arg.strip_prefix('-') {
            Some("-") => {
                parsed.trailing = Some(args.cloned().collect());
                break;
            }
            Some(long) if long.starts_with('-') => {
                return Err(ErrorKind::Usage(format!("invalid option {arg}")));
            }
            Some(group) if !group.is_empty() => group.chars(),
            _ => {
                parsed.operands.push(arg.clone());
                if optstring.starts_with('+') {
                    parsed.operands.extend(args.by_ref().cloned());
                }
                continue;
            }
        };
        while let Some(letter) = group.next() {
            let optstring_parts = optstring.split_once(letter).filter(|_| letter.is_alphanumeric());
            let (_, suffix) = optstring_parts
                .ok_or_else(|| ErrorKind::Usage(format!("invalid option -{letter}")))?;
            if !suffix.starts_with(':') {
                parsed.flags.push((letter, String::new()));
                continue;
            }
            let attached = Some(group.as_str()).filter(|value| !value.is_empty());
            let value = attached.or_else(|| args.next().map(String::as_str));
            let value =
                value.ok_or_else(|| ErrorKind::Usage(format!("-{letter} needs a value")))?;
            parsed.flags.push((letter, value.to_owned()));
            break;
        }
    }
    Ok(parsed)
}

impl ParsedArguments {
    pub fn has_flag(&self, letter: char) -> bool {
        self.get_value(letter).is_some()
    }

    /// Returns the last value given for option `letter`.
    pub fn get_value(&self, letter: char) -> Option<&str> {
        self.flags.iter().rfind(|(flag, _)| *flag == letter).map(|(_, value)| value.as_str())
    }
}
