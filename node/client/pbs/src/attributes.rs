//! Named attributes of a job, queue, server, node or reservation.

use std::borrow::Cow;

use hansa_model::TimestampMs;

use crate::clock::format_local_time;

pub enum AttributeValue {
    Text(String),
    Number(i64),
    /// `name.member = value` in text, and an object in JSON.
    Group(Attributes),
    /// `A=1,B=2` in text, and an object in JSON.
    Variables(Attributes),
    /// `a, b` in text, and an array in JSON.
    List(Vec<String>),
}

#[derive(Default)]
pub struct Attributes(pub Vec<(Cow<'static, str>, AttributeValue)>);

impl Attributes {
    pub fn push(&mut self, name: impl Into<Cow<'static, str>>, value: AttributeValue) {
        self.0.push((name.into(), value));
    }

    pub fn add_text(&mut self, name: impl Into<Cow<'static, str>>, value: impl ToString) {
        self.push(name, AttributeValue::Text(value.to_string()));
    }

    pub fn add_optional(&mut self, name: &'static str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.add_text(name, value);
        }
    }

    pub fn add_number(&mut self, name: &'static str, value: impl TryInto<i64>) {
        self.push(name, AttributeValue::Number(value.try_into().unwrap_or(i64::MAX)));
    }

    pub fn add_bool(&mut self, name: &'static str, value: bool) {
        self.add_text(name, if value { "True" } else { "False" });
    }

    pub fn add_date(&mut self, name: &'static str, time: impl Into<Option<TimestampMs>>) {
        self.add_optional(
            name,
            time.into().map(|time| format_local_time(time, "%a %b %e %H:%M:%S %Y")),
        );
    }

    /// Adds `items` joined by commas, unless there are none.
    pub fn add_joined(
        &mut self,
        name: &'static str,
        items: impl IntoIterator<Item = impl ToString>,
    ) {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        self.add_optional(name, (!items.is_empty()).then(|| items.join(",")));
    }

    /// Adds site-defined resources. A value is added as a number only if it round-trips to the same
    /// text.
    pub fn add_resources(&mut self, resources: &hansa_model::Resources) {
        for (name, value) in resources {
            if self.get(name).is_none() {
                let number =
                    value.parse::<i64>().ok().filter(|parsed| parsed.to_string() == *value);
                self.push(
                    name.to_string(),
                    number.map_or(AttributeValue::Text(value.to_string()), AttributeValue::Number),
                );
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&AttributeValue> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    /// Iterates over `(name, text)` pairs, with each group flattened to `name.member` entries.
    pub fn iter_flattened(&self) -> impl Iterator<Item = (Cow<'_, str>, String)> {
        self.0.iter().flat_map(|(name, value)| match value {
            AttributeValue::Group(members) => {
                let flatten_member = |(member, value): &(_, AttributeValue)| {
                    (format!("{name}.{member}").into(), value.to_text())
                };
                members.0.iter().map(flatten_member).collect()
            }
            value => vec![(Cow::from(name.as_ref()), value.to_text())],
        })
    }
}

impl AttributeValue {
    pub fn to_text(&self) -> String {
        match self {
            Self::Text(text) => escape_control_characters(text).into_owned(),
            Self::Number(number) => number.to_string(),
            Self::List(items) => items.join(", "),
            Self::Group(members) | Self::Variables(members) => {
                let escaped = |value: &Self| value.to_text().replace(',', "\\,");
                let pairs = members.0.iter().map(|(name, value)| {
                    format!("{}={}", escape_control_characters(name), escaped(value))
                });
                pairs.collect::<Vec<_>>().join(",")
            }
        }
    }
}

/// Escapes control characters, so that a line break in a value cannot be parsed as the start of
/// another attribute.
pub fn escape_control_characters(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect::<String>().into()
}
