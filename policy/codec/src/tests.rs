use hansa_property::{any, check_property};
use serde::Deserialize;

use super::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct ReleasedRecord {
    count: u32,
    state: ReleasedState,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum ReleasedState {
    Queued,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ExtendedRecord {
    count: u32,
    state: ExtendedState,
    #[serde(with = "Since::<2>")]
    limit: Option<u64>,
    #[serde(with = "Ignorable::<2>")]
    comment: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum ExtendedState {
    Queued,
    Retrying(#[serde(with = "NewVariant::<2>")] u8),
}

fn create_version_1_record(count: u32) -> ExtendedRecord {
    ExtendedRecord { count, state: ExtendedState::Queued, limit: None, comment: String::new() }
}

#[test]
fn value_without_new_fields_keeps_released_bytes_and_digest() {
    let released = ReleasedRecord { count: 300, state: ReleasedState::Queued };
    assert_eq!(encode(&released), [251, 44, 1, 0]);
    assert_eq!(encode(&create_version_1_record(300)), encode(&released));
    assert_eq!(decode::<ExtendedRecord>(&encode(&released)).unwrap(), create_version_1_record(300));
    assert_eq!(Digest::from_value(&create_version_1_record(300)), Digest::from_value(&released));
}

#[test]
fn value_encodes_only_in_versions_that_define_its_fields() {
    let inputs = (any::<u32>(), 0..32, any::<Option<u64>>(), any::<Option<u8>>());
    check_property(1000, inputs, |(count, shift, limit, retry_count)| {
        let state = retry_count.map_or(ExtendedState::Queued, ExtendedState::Retrying);
        let value = ExtendedRecord { limit, state, ..create_version_1_record(count >> shift) };
        let required =
            if value == create_version_1_record(value.count) { Version::FIRST } else { Version(2) };
        assert_eq!(get_required_version(&value), required);
        assert_eq!(get_version(&encode(&value)), required);
        for available in Version::iter_supported() {
            let mut bytes = vec![7];
            let encoded = encode_version_into(&value, available, &mut bytes);
            assert_eq!(encoded, check_version(&value, available));
            if available < required {
                assert_eq!((encoded, bytes), (Err(EncodeError { required, available }), vec![7]));
            } else {
                assert_eq!(get_version(&bytes[1..]), available);
                assert_eq!(decode::<ExtendedRecord>(&bytes[1..]).unwrap(), value);
            }
        }
    });
}

#[test]
fn ignorable_field_is_omitted_in_older_versions() {
    let value = ExtendedRecord { comment: "shown".into(), ..create_version_1_record(1) };
    for (version, expected) in
        [(Version::FIRST, create_version_1_record(1)), (Version(2), value.clone())]
    {
        let mut bytes = Vec::new();
        encode_version_into(&value, version, &mut bytes).unwrap();
        assert_eq!(decode::<ExtendedRecord>(&bytes).unwrap(), expected);
    }
}

#[test]
fn decoder_rejects_newer_versions_and_variants() {
    let error = decode::<ExtendedRecord>(&[0xff, 99, 0, 1, 0]).unwrap_err().to_string();
    let current = Version::CURRENT;
    assert!(error.contains("version 99") && error.contains(&format!("1 to {current}")), "{error}");
    let newer = encode(&ExtendedRecord { limit: Some(1), ..create_version_1_record(1) });
    assert!(decode_up_to::<ExtendedRecord>(&newer, Version::FIRST).is_err());
    // `Retrying(5)` with no version marker.
    assert!(decode::<ExtendedRecord>(&[1, 1, 5]).is_err());
}

#[test]
fn only_decode_prefix_ignores_trailing_bytes() {
    let bytes = [encode(&create_version_1_record(1)), vec![9, 9]].concat();
    assert!(matches!(decode::<ExtendedRecord>(&bytes), Err(DecodeError::Trailing(2))));
    assert_eq!(decode_prefix::<ExtendedRecord>(&bytes).unwrap(), create_version_1_record(1));
}
