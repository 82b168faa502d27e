//! Fuzzes the parsing and validation of a site's policy file.

#![no_main]

use hansa_model::policy::{Policy, PolicySource};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let source = PolicySource::from(text);
    if let Err(error) = Policy::parse(&source) {
        assert!(!error.to_string().is_empty());
    }
});
