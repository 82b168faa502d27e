//! Escapes untrusted text from jobs or remote sites for output to terminals and log lines.

/// Writes each control character as an escape sequence, such as `\n` or `\u{1b}`.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_debug());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaping_is_idempotent_and_affects_only_control_characters() {
        let escaped = escape_controls("a\u{1b}[2J\n\u{9b}\"č\\");
        assert_eq!(escaped, "a\\u{1b}[2J\\n\\u{9b}\"č\\");
        assert_eq!(escape_controls(&escaped), escaped);
    }
}
