//! Fuzzes ids, names, sizes, durations and arrays: each parsed value must format as text that
//! parses to an equal value.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use hansa_model::{
    ArraySpec, ByteSize, DurationMs, JobRef, NodeName, QueueName, SiteName, UserName,
};

fn assert_round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().expect("a formatted value must parse"), value);
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert_round_trip::<JobRef>(text);
    assert_round_trip::<SiteName>(text);
    assert_round_trip::<NodeName>(text);
    assert_round_trip::<QueueName>(text);
    assert_round_trip::<UserName>(text);
    assert_round_trip::<ByteSize>(text);
    assert_round_trip::<DurationMs>(text);
    if let Ok(ArraySpec { tasks, .. }) = text.parse() {
        let reparsed =
            tasks.to_string().parse::<ArraySpec>().expect("a formatted value must parse").tasks;
        assert_eq!((reparsed.to_string(), reparsed.count()), (tasks.to_string(), tasks.count()));
        let last = tasks.count() - 1;
        assert_eq!(tasks.get_index(last).and_then(|index| tasks.get_position(index)), Some(last));
    }
});
