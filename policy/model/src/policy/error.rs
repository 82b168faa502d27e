//! Policy file errors and their line and column positions.

use std::fmt;

use toml::de::{DeTable, DeValue};

use super::PolicySource;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct PolicyError {
    /// One-based line and column.
    pub position: Option<(usize, usize)>,
    pub cause: String,
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((line, column)) = self.position {
            write!(f, "line {line}, column {column}: ")?;
        }
        f.write_str(&self.cause)
    }
}

impl PolicyError {
    pub(super) fn from_toml(text: &str, error: &toml::de::Error) -> Self {
        let position = error.span().map(|span| get_line_and_column(text, span.start));
        let cause =
            format_unknown_name_error(error.message()).unwrap_or_else(|| error.message().into());
        Self { position, cause }
    }
}

/// Reformats serde's "unknown field `a`, expected one of `b`, `c`" and "unknown variant" messages,
/// adding a suggestion.
fn format_unknown_name_error(message: &str) -> Option<String> {
    let (kind, rest) = (message.strip_prefix("unknown field `").map(|rest| ("key", rest)))
        .or_else(|| Some(("value", message.strip_prefix("unknown variant `")?)))?;
    let (name, expected) = rest.rsplit_once("`, expected ")?;
    let known_names: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    // Suggest `max.walltime` for `max_walltime`.
    let dotted = name
        .split_once('_')
        .filter(|(table, _)| ["min", "max"].contains(table) && known_names.contains(table));
    let dotted = dotted.map(|(table, key)| format!("{table}.{key}"));
    Some(match dotted.as_deref().or_else(|| find_closest_name(name, known_names.iter().copied())) {
        Some(suggestion) => format!("unknown {kind} {name:?}; did you mean {suggestion:?}?"),
        None => format!("unknown {kind} {name:?}; use one of: {}", known_names.join(", ")),
    })
}

/// Returns the entry of `candidates` of which `name` is most likely a misspelling.
pub fn find_closest_name<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let name: String = name.chars().take(80).flat_map(char::to_lowercase).collect();
    let compute_distance = |candidate: &str| strsim::osa_distance(&name, &candidate.to_lowercase());
    let is_plausible = |&(distance, candidate): &(usize, &str)| {
        let is_substring = candidate.contains(&name) || name.contains(candidate);
        distance <= name.len().div_ceil(3) || (is_substring && name.len().min(candidate.len()) > 3)
    };
    let scored = candidates.into_iter().map(|candidate| (compute_distance(candidate), candidate));
    scored.filter(is_plausible).min().map(|(_, candidate)| candidate)
}

fn get_line_and_column(text: &str, offset: usize) -> (usize, usize) {
    let prefix = &text[..text.floor_char_boundary(offset)];
    let line = prefix.rsplit('\n').next().unwrap_or_default();
    (prefix.matches('\n').count() + 1, line.chars().count() + 1)
}

/// A well-formed but invalid policy value, identified by its key path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValidationError {
    pub(super) keys: Vec<String>,
    pub(super) cause: String,
}

impl ValidationError {
    pub fn new(key: impl ToString, cause: impl Into<String>) -> Self {
        Self { keys: vec![key.to_string()], cause: cause.into() }
    }

    /// Creates an error for the value at the path `keys`.
    pub fn from_key_path<const N: usize>(keys: [&str; N], cause: impl ToString) -> Self {
        Self { keys: keys.map(str::to_owned).into(), cause: cause.to_string() }
    }

    /// Creates an error for a `key` that refers to an undefined `name` of the given `kind`.
    pub fn from_undefined_name<'a>(
        key: impl ToString,
        kind: &str,
        name: &str,
        known_names: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let hint = find_closest_name(name, known_names)
            .map(|suggestion| format!("; did you mean {suggestion:?}?"));
        Self::new(key, format!("there is no {kind} {name:?}{}", hint.unwrap_or_default()))
    }

    /// Prepends the enclosing table's `key` to the key path. The key of an array element is its
    /// zero-based index.
    pub fn with_parent_key(mut self, key: impl ToString) -> Self {
        self.keys.insert(0, key.to_string());
        self
    }

    /// Converts to a `PolicyError` positioned at the innermost key that is present in `source`.
    pub fn into_policy_error(self, source: &PolicySource) -> PolicyError {
        let text = source.get_text_without_bom();
        let root = DeValue::Table(DeTable::parse_recoverable(text).0.into_inner());
        let (mut value, mut offset) = (&root, None);
        for key in &self.keys {
            let inner = match value {
                DeValue::Array(_) => key.parse().ok().and_then(|index: usize| value.get(index)),
                _ => value.get(key.as_str()),
            };
            let Some(inner) = inner else { break };
            (value, offset) = (inner.get_ref(), Some(inner.span().start));
        }
        PolicyError {
            position: offset.map(|offset| get_line_and_column(text, offset)),
            cause: format!("{}: {}", self.keys.join(".").escape_debug(), self.cause),
        }
    }
}
