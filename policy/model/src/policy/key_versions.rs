//! The format version that added each policy key. A replica of an older version cannot parse a
//! policy that contains the key, even with its default value.

use super::{PolicyError, PolicySource, ValidationError};
use crate::Version;

/// The dotted path of each key or table that version 1 lacks, with the version that added it.
const KEY_VERSIONS: &[(&str, Version)] = &[
    ("peers", Version(2)),
    ("fairshare.weights", Version(2)),
    ("users.max_queued_jobs", Version(2)),
    ("users.max_request_rate", Version(2)),
];

impl PolicySource {
    /// Checks that replicas of `site_version` know every key of the policy.
    pub fn check_key_versions(&self, site_version: Version) -> Result<(), PolicyError> {
        let text = self.get_text_without_bom();
        let root = toml::from_str(text).map_err(|error| PolicyError::from_toml(text, &error))?;
        let root = toml::Value::Table(root);
        for &(path, required) in KEY_VERSIONS {
            let value = path.split('.').try_fold(&root, |table, key| table.get(key));
            if required > site_version && value.is_some() {
                let cause = format!(
                    "the key needs format version {required}, and the site writes version \
                     {site_version} until all of its replicas are upgraded"
                );
                let keys = path.split('.').map(str::to_owned).collect();
                return Err(ValidationError { keys, cause }.into_policy_error(self));
            }
        }
        Ok(())
    }
}
