//! Splits a directive into tokens and a value into items, without expanding variables.

use crate::ErrorKind;

/// Splits `line` at whitespace. Single or double quotes group text and are removed, a backslash
/// escapes the next character, and a token that starts with `#` begins a comment. After a trailing
/// backslash, `next_line` supplies the continuation.
pub(crate) fn split_tokens(
    line: &str,
    mut next_line: impl FnMut() -> Option<String>,
) -> Result<Vec<String>, ErrorKind> {
    let mut tokens = Vec::new();
    let mut token: Option<String> = None;
    let mut quote = None;
    let mut line = Some(line.to_owned());
    while let Some(text) = line.take() {
        let mut characters = text.chars();
        while let Some(character) = characters.next() {
            match (character, quote) {
                ('\\', _) if characters.as_str().trim().is_empty() => {
                    line = next_line();
                    break;
                }
                ('\\', None | Some('"')) => token.get_or_insert_default().extend(characters.next()),
                (closing, Some(opening)) if closing == opening => quote = None,
                ('"' | '\'', None) => {
                    quote = Some(character);
                    token.get_or_insert_default();
                }
                ('#', None) if token.is_none() => break,
                (whitespace, None) if whitespace.is_whitespace() => tokens.extend(token.take()),
                (char::REPLACEMENT_CHARACTER, _) => {
                    return Err(ErrorKind::Usage(
                        "the directive is not valid UTF-8: save the script as UTF-8".into(),
                    ));
                }
                _ => token.get_or_insert_default().push(character),
            }
        }
    }
    tokens.extend(token);
    quote.map_or(Ok(tokens), |opening| {
        Err(ErrorKind::Usage(format!("the quote {opening} is not closed")))
    })
}

/// Splits `list` at `separator` and trims the items. Separators within quotes are ignored, and the
/// quotes are kept.
pub(crate) fn split_items(list: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut quote = None;
    let is_separator = move |character| {
        match quote {
            Some(open) if open == character => quote = None,
            None if character == '"' || character == '\'' => quote = Some(character),
            _ => {}
        }
        quote.is_none() && character == separator
    };
    list.split(is_separator).map(str::trim)
}

/// Splits `name=value` or `name`, and removes the value's quotes.
pub(crate) fn split_assignment(item: &str) -> (&str, Option<&str>) {
    match item.split_once('=') {
        Some((name, value)) => (name.trim(), Some(strip_quotes(value.trim()))),
        None => (item, None),
    }
}

pub(crate) fn strip_quotes(value: &str) -> &str {
    let strip = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    let strip_if_single_pair = |quote| strip(quote).filter(|inside: &&str| !inside.contains(quote));
    strip_if_single_pair('"').or_else(|| strip_if_single_pair('\'')).unwrap_or(value)
}

pub(crate) fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}
