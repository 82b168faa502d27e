//! Tests that the check detects each kind of format change, and that released golden files are
//! unchanged.

use hansa_model::Digest;
use hansa_model::codec::{NewVariant, Since};

use super::*;

/// Declares a struct `Job` that contains an enum `State`, and compares it with the released layout.
macro_rules! compare_with_released {
    ({ $($fields:tt)* }, { $($variants:tt)* }) => {{
        #[derive(Serialize, Deserialize)]
        struct Job { $($fields)* }
        #[derive(Serialize, Deserialize)]
        enum State { $($variants)* }
        compare_with_golden_file::<Job>(&create_released_file(), Version::FIRST)
    }};
}

fn create_released_file() -> GoldenFile {
    #[derive(Serialize, Deserialize)]
    struct Job {
        done: u32,
        failed: u32,
        state: State,
    }

    #[derive(Serialize, Deserialize)]
    enum State {
        Queued,
        Held,
    }

    create_golden_file::<Job>(Version::FIRST)
}

#[test]
fn renames_and_versioned_additions_pass() {
    let rename_result =
        compare_with_released!({ done_count: u32, failed: u32, state: State }, { Pending, Held });
    rename_result.unwrap();
    let extension_result = compare_with_released!(
        { done: u32, failed: u32, state: State, #[serde(with = "Since::<2>")] limit: u32 },
        { Queued, Held, Retrying(#[serde(with = "NewVariant::<2>")] u32) }
    );
    extension_result.unwrap();
}

#[test]
fn reordered_narrowed_or_unversioned_members_fail_format_check() {
    let results = [
        compare_with_released!({ failed: u32, done: u32, state: State }, { Queued, Held }),
        compare_with_released!({ done: u32, failed: u32, state: State }, { Held, Queued }),
        compare_with_released!({ done: u16, failed: u32, state: State }, { Queued, Held }),
        compare_with_released!({ done: u32, failed: u32, state: State, limit: u32 }, { Queued, Held }),
        compare_with_released!({ done: u32, failed: u32, state: State }, { Queued, Held, Retrying }),
        compare_with_released!({ done: u32, failed: u32, state: State }, { Queued }),
    ];
    assert!(results.iter().all(Result::is_err), "{results:?}");
}

#[test]
fn files_of_version_1_are_unchanged() {
    let entries = fs::read_dir(get_directory(Version::FIRST)).unwrap();
    let paths: BTreeSet<_> = entries.map(|entry| entry.unwrap().path()).collect();
    let contents: Vec<_> = paths.iter().flat_map(|path| fs::read(path).unwrap()).collect();
    assert_eq!(
        Digest::from_content(&contents).to_string(),
        "f5117deaf253a03ad329810e14d084553e89ea11"
    );
}
