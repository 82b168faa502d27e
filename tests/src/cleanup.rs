//! Cleanup in destructors, which also run while a failed test unwinds.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

/// Runs `cleanup`. If it panics while the test is already unwinding, the panic is printed and
/// caught, because a second panic that escapes a destructor aborts every test in the process.
pub fn run_cleanup(cleanup: impl FnOnce()) {
    if !thread::panicking() {
        cleanup();
    } else if panic::catch_unwind(AssertUnwindSafe(cleanup)).is_err() {
        eprintln!("cleanup panicked while the failed test was unwinding");
    }
}
