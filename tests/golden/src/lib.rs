//! Golden files: the encoding of every stored and transmitted type in each released format version.
//!
//! `v<N>/<name>.json` contains encoded values that together cover every variant, and the order of
//! the fields and variants. The bytes alone would not reveal that two fields of the same type were
//! swapped.

mod sampler;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use hansa_model::codec::EncodeError;
use hansa_model::{Version, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sampler::{Layout, Sampler};

#[derive(Serialize, Deserialize)]
struct GoldenFile {
    /// Encoded sample values, in base64.
    values: Vec<String>,
    /// Each distinct layout, stored once under the first path at which it occurs.
    layouts: BTreeMap<String, Layout>,
}

fn get_directory(version: Version) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("v{version}"))
}

/// Extracts into `directory` the fixture that `make-sites` recorded for `version`: two sites and
/// listings of their contents.
pub fn unpack_sites(version: Version, directory: &Path) {
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xzf"]).arg(get_directory(version).join("sites.tar.gz"));
    assert!(tar.current_dir(directory).status().expect("failed to run tar").success());
}

/// Panics unless `T` still decodes and encodes the contents of the golden files called `name`.
///
/// If `HANSA_FREEZE` is set, first writes the current version's file unless it already exists.
#[track_caller]
pub fn check_format<T: Serialize + DeserializeOwned>(name: &str) {
    let get_path = |version| get_directory(version).join(name).with_added_extension("json");
    if std::env::var_os("HANSA_FREEZE").is_some() && !get_path(Version::CURRENT).exists() {
        write_golden_file::<T>(&get_path(Version::CURRENT));
    }
    let released_versions: Vec<_> =
        Version::iter_supported().filter(|&version| get_path(version).exists()).collect();
    assert!(!released_versions.is_empty(), "no version has a golden file called {name}");
    for version in released_versions {
        let text = fs::read(get_path(version)).expect("failed to read the golden file");
        let golden: GoldenFile =
            serde_json::from_slice(&text).expect("the golden file must be valid JSON");
        if let Err(cause) = compare_with_golden_file::<T>(&golden, version) {
            panic!("the released format of {name} in version {version} has changed: {cause}");
        }
    }
    for value in
        Sampler::default().generate_values::<T>().expect("the type must accept generated values")
    {
        let bytes = encode_version(&value, Version::CURRENT)
            .expect("the value must encode in the current version");
        let decoded: T = codec::decode(&bytes).expect("an encoded value must decode");
        assert_eq!(encode_version(&decoded, Version::CURRENT), Ok(bytes), "{name}");
    }
}

fn encode_version(value: &impl Serialize, version: Version) -> Result<Vec<u8>, EncodeError> {
    let mut bytes = Vec::new();
    codec::encode_version_into(value, version, &mut bytes).map(|()| bytes)
}

/// How a type differs from its golden file.
#[derive(Debug, thiserror::Error)]
enum FormatMismatch {
    #[error(transparent)]
    Base64(#[from] base64::DecodeError),
    #[error(transparent)]
    Sampler(#[from] serde::de::value::Error),
    #[error("value {index}: {error}")]
    Undecodable { index: usize, error: codec::DecodeError },
    #[error("value {index} re-encodes to different bytes")]
    DifferentEncoding { index: usize },
    #[error("{type_name} is not at {path}")]
    MissingType { type_name: String, path: String },
    #[error("{type_name} has lost a variant, or has one without `NewVariant`")]
    VariantCount { type_name: String },
    #[error("{type_name}::{name} has moved from index {index}")]
    IndexChanged { type_name: String, name: String, index: usize },
}

fn compare_with_golden_file<T: Serialize + DeserializeOwned>(
    golden: &GoldenFile,
    version: Version,
) -> Result<(), FormatMismatch> {
    for (index, text) in golden.values.iter().enumerate() {
        let bytes = BASE64_STANDARD.decode(text)?;
        let value: T =
            codec::decode(&bytes).map_err(|error| FormatMismatch::Undecodable { index, error })?;
        if encode_version(&value, version) != Ok(bytes) {
            return Err(FormatMismatch::DifferentEncoding { index });
        }
    }
    let mut sampler = Sampler::default();
    version.run_with_version(|| sampler.generate_values::<T>())?;
    for (path, released_layout) in &golden.layouts {
        let current_layout = sampler.layouts.get(path);
        let current_layout = current_layout.ok_or_else(|| FormatMismatch::MissingType {
            type_name: released_layout.type_name.clone(),
            path: path.clone(),
        })?;
        compare_layouts(released_layout, current_layout)?;
        let version_variant_count = current_layout.names.len() - sampler.count_newer_variants(path);
        if released_layout.is_enum && version_variant_count != released_layout.names.len() {
            return Err(FormatMismatch::VariantCount {
                type_name: current_layout.type_name.clone(),
            });
        }
    }
    Ok(())
}

/// Checks that each name in both layouts has the same index. Renames are allowed.
fn compare_layouts(released: &Layout, current: &Layout) -> Result<(), FormatMismatch> {
    for (index, name) in released.names.iter().enumerate() {
        if current.names.contains(name) && current.names.get(index) != Some(name) {
            let (type_name, name) = (current.type_name.clone(), name.clone());
            return Err(FormatMismatch::IndexChanged { type_name, name, index });
        }
    }
    Ok(())
}

fn create_golden_file<T: Serialize + DeserializeOwned>(version: Version) -> GoldenFile {
    let mut sampler = Sampler::default();
    let values = sampler.generate_values::<T>().expect("the type must accept generated values");
    let encode = |value| {
        encode_version(value, version).expect("the value must encode in the requested version")
    };
    let values = values.iter().map(|value| BASE64_STANDARD.encode(encode(value))).collect();
    let mut distinct_layouts = BTreeSet::new();
    sampler.layouts.retain(|_, layout| distinct_layouts.insert(layout.clone()));
    GoldenFile { values, layouts: sampler.layouts }
}

fn write_golden_file<T: Serialize + DeserializeOwned>(path: &Path) {
    let text = serde_json::to_string(&create_golden_file::<T>(Version::CURRENT))
        .expect("failed to serialize the golden file");
    // Write each value and each layout on its own line.
    let (values, layouts) =
        text.split_once("\"layouts\":{").expect("the JSON must contain the layouts field");
    let (values, layouts) = (values.replace("\",\"", "\",\n\""), layouts.replace("},", "},\n"));
    fs::create_dir_all(path.parent().expect("path must have a parent"))
        .expect("failed to create the directory");
    fs::write(path, format!("{values}\n\"layouts\":{{\n{layouts}\n"))
        .expect("failed to write the golden file");
}
