//! Removes passwords from a policy's text, for monitors and the audit log.

use toml::de::{DeTable, DeValue};

use super::PolicySource;

const PLACEHOLDER: &str = "REDACTED";

impl PolicySource {
    /// Returns a copy in which the password in `mail.smtp` is replaced by `PLACEHOLDER`.
    pub fn redact_passwords(&self) -> Self {
        let (text, mut redacted) = (self.get_text_without_bom(), self.clone());
        let root = DeValue::Table(DeTable::parse_recoverable(text).0.into_inner());
        if let Some(smtp) = root.get("mail").and_then(|mail| mail.get_ref().get("smtp"))
            && let Some(url) = smtp.get_ref().as_str().and_then(redact_url)
        {
            redacted.text = text.into();
            redacted.text.replace_range(smtp.span(), &toml::Value::from(url).to_string());
        }
        redacted
    }
}

/// Returns `url` without its password, or `None` if it has none. The password extends to the last
/// `@`, so that one with unescaped delimiters is removed too.
fn redact_url(url: &str) -> Option<String> {
    let (scheme, remainder) = url.split_once("://")?;
    let (credentials, host) = remainder.rsplit_once('@')?;
    let (user, _password) = credentials.split_once(':')?;
    Some(format!("{scheme}://{user}:{PLACEHOLDER}@{host}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn smtp_password_is_redacted_in_every_toml_syntax() {
        for template in [
            "[mail]\nsmtp = URL # comment\n",
            "mail.smtp = URL",
            "mail = { sender = \"é@example.org\", smtp = URL }",
        ] {
            let expected = template.replace("URL", "\"smtp://ann:REDACTED@mail:587\"");
            for url in
                ["'smtp://ann:s@c/ret@mail:587'", r#""smtp://ann\u003asecret\u0040mail:587""#]
            {
                let source = PolicySource::from(&*template.replace("URL", url));
                assert_eq!(source.redact_passwords().text, expected);
            }
        }
        let source = PolicySource::from("mail.smtp = 'smtp://localhost:25'");
        assert_eq!(source.redact_passwords(), source);
    }
}
