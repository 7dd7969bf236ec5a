//! Other crates' parsers panic on some damaged files, which are to be refused like any other.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::thread;

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The result of `parse`, or the message of its panic, which is not printed. What it has changed
/// must not be used after an error.
pub fn catch_panic<T>(parse: impl FnOnce() -> T) -> Result<T, String> {
    static QUIETED: Once = Once::new();
    if !thread::panicking() {
        QUIETED.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !IS_CATCHING.get() {
                    report(panic);
                }
            }));
        });
    }
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_CATCHING.set(was_catching);
    result.map_err(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or(cause.downcast_ref::<&str>().copied());
        format!("{:.200}", text.and_then(|it| it.lines().next()).unwrap_or("no cause is given"))
    })
}
