//! Generates values of any `Deserialize` type until every variant of every nested enum has
//! occurred.
//!
//! No value is a default: options are `Some`, collections have one element, and numbers differ from
//! each other and use the full width of their type.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::codec::NEWER_VALUE_MESSAGE;
use serde::de::value::{Error, U32Deserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Visitor};
use serde::{Deserialize, Serialize};

const VARIANT_ALIASES: [&str; 1] = ["license"];

/// The names of a struct's fields or an enum's variants, in encoding order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Layout {
    pub type_name: String,
    pub is_enum: bool,
    pub names: Vec<String>,
}

#[derive(Default)]
pub struct Sampler {
    /// Layouts keyed by path: the field and variant indexes from the root to the type.
    pub layouts: BTreeMap<String, Layout>,
    /// Paths of variants whose nested variants have all been generated.
    exhausted_variants: BTreeSet<String>,
    /// Paths of variants that do not exist in the active format version.
    newer_variants: BTreeSet<String>,
    /// Number of enums in the current value that still have a variant that is not exhausted.
    unfinished_count: usize,
    covered_variants: BTreeSet<(&'static [&'static str], usize)>,
    value_count: u8,
}

impl Sampler {
    /// Returns at least one value. Each additional value contains a variant that no earlier value
    /// has.
    pub fn generate_values<T: DeserializeOwned>(&mut self) -> Result<Vec<T>, Error> {
        let mut values = Vec::new();
        loop {
            let covered_count = self.covered_variants.len();
            self.unfinished_count = 0;
            let newer_count = self.newer_variants.len();
            let root = SampleDeserializer { sampler: self, path: "$".into(), field: "" };
            let value = match T::deserialize(root) {
                Err(_) if self.newer_variants.len() > newer_count => continue,
                value => value?,
            };
            if values.is_empty() || self.covered_variants.len() > covered_count {
                values.push(value);
            }
            if self.unfinished_count == 0 {
                return Ok(values);
            }
        }
    }

    pub fn count_newer_variants(&self, enum_path: &str) -> usize {
        let is_of_enum =
            |path: &&String| path.rsplit_once('.').is_some_and(|(parent, _)| parent == enum_path);
        self.newer_variants.iter().filter(is_of_enum).count()
    }

    /// Returns the next number in a cycle from 1 to 100, which fits every integer type.
    fn generate_number(&mut self) -> u8 {
        self.value_count = self.value_count % 100 + 1;
        self.value_count
    }

    fn find_unexhausted_variant(&self, path: &str, variant_count: usize) -> Option<usize> {
        (0..variant_count)
            .find(|index| !self.exhausted_variants.contains(&format!("{path}.{index}")))
    }
}

/// A deserializer that generates the part of the value at `path`.
struct SampleDeserializer<'a> {
    sampler: &'a mut Sampler,
    path: String,
    /// Name of the innermost named field, used to generate content for types that validate it.
    field: &'static str,
}

impl<'a> SampleDeserializer<'a> {
    fn record_layout(&mut self, type_name: &str, is_enum: bool, names: &[&str]) {
        let names = names.iter().map(|name| name.to_string()).collect();
        let layout = Layout { type_name: type_name.into(), is_enum, names };
        self.sampler.layouts.insert(self.path.clone(), layout);
    }

    fn enter_child(&mut self, index: usize, field: &'static str) -> SampleDeserializer<'_> {
        SampleDeserializer { sampler: self.sampler, path: format!("{}.{index}", self.path), field }
    }

    fn into_elements(self, count: usize, fields: &'static [&'static str]) -> ElementAccess<'a> {
        ElementAccess { parent: self, indexes: 0..count, fields }
    }
}

macro_rules! generate_numbers {
    ($($deserialize:ident, $visit:ident, $type:ty, $base:expr;)*) => {$(
        fn $deserialize<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit($base + <$type>::from(self.sampler.generate_number()))
        }
    )*};
}

impl<'de> Deserializer<'de> for SampleDeserializer<'_> {
    type Error = Error;

    generate_numbers! {
        deserialize_u8, visit_u8, u8, 0;
        deserialize_u16, visit_u16, u16, 1 << 8;
        deserialize_u32, visit_u32, u32, 1 << 16;
        deserialize_u64, visit_u64, u64, 1 << 32;
        deserialize_u128, visit_u128, u128, 1 << 64;
        deserialize_i16, visit_i16, i16, -1 << 9;
        deserialize_i32, visit_i32, i32, -1 << 17;
        deserialize_i64, visit_i64, i64, -1 << 33;
        deserialize_f32, visit_f32, f32, 0.5;
        deserialize_f64, visit_f64, f64, 0.5;
    }

    serde::forward_to_deserialize_any! { i8 i128 char identifier ignored_any }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom(format!("the type at {} has no positional encoding", self.path)))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(true)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let prefix = if matches!(self.field, "command" | "restart") { "/" } else { "" };
        visitor.visit_string(format!("{prefix}text{}", self.sampler.generate_number()))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_byte_buf(vec![0xff, 0, self.sampler.generate_number()])
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(1, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.into_elements(length, &[]))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.into_elements(2, &[]))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        type_name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.record_layout(type_name, false, fields);
        if fields == ["first", "last", "step"] {
            return visitor.visit_seq(de::value::SeqDeserializer::new([3u32, 703, 7].into_iter()));
        }
        visitor.visit_seq(self.into_elements(fields.len(), fields))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        type_name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // The second variant of `OsString` exists only on Windows.
        let variants = if type_name == "OsString" { &variants[..1] } else { variants };
        self.record_layout(type_name, true, variants);
        // Serde lists aliases among the variants.
        let variant_count = variants.iter().filter(|name| !VARIANT_ALIASES.contains(name)).count();
        let index = self.sampler.find_unexhausted_variant(&self.path, variant_count).unwrap_or(0);
        let unfinished_count = self.sampler.unfinished_count;
        let value =
            visitor.visit_enum(SampleEnumAccess(index, self.enter_child(index, variants[index])));
        let Self { sampler, path, .. } = self;
        let value = value.map_err(|error| {
            if error.to_string() != NEWER_VALUE_MESSAGE {
                return error;
            }
            sampler.exhausted_variants.insert(format!("{path}.{index}"));
            sampler.newer_variants.insert(format!("{path}.{index}"));
            // Return a different message, so that enclosing variants are not also classified as
            // newer.
            Error::custom(format!("{type_name}::{} is newer", variants[index]))
        })?;
        sampler.covered_variants.insert((variants, index));
        if sampler.unfinished_count == unfinished_count {
            sampler.exhausted_variants.insert(format!("{path}.{index}"));
        }
        if sampler.find_unexhausted_variant(&path, variant_count).is_some() {
            sampler.unfinished_count += 1;
        }
        Ok(value)
    }
}

/// Generates the fields of a struct, the elements of a sequence, or the key and value of a map
/// entry.
struct ElementAccess<'a> {
    parent: SampleDeserializer<'a>,
    indexes: std::ops::Range<usize>,
    fields: &'static [&'static str],
}

impl<'de> de::SeqAccess<'de> for ElementAccess<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(index) = self.indexes.next() else { return Ok(None) };
        let field = self.fields.get(index).copied().unwrap_or(self.parent.field);
        seed.deserialize(self.parent.enter_child(index, field)).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for ElementAccess<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_key_seed(seed)?.ok_or_else(|| Error::custom("a map value has no key"))
    }
}

struct SampleEnumAccess<'a>(usize, SampleDeserializer<'a>);

impl<'de, 'a> de::EnumAccess<'de> for SampleEnumAccess<'a> {
    type Error = Error;
    type Variant = SampleDeserializer<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, SampleDeserializer<'a>), Error> {
        Ok((seed.deserialize(U32Deserializer::new(self.0 as u32))?, self.1))
    }
}

impl<'de> de::VariantAccess<'de> for SampleDeserializer<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let variant_name = self.field;
        self.deserialize_struct(variant_name, fields, visitor)
    }
}
