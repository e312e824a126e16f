//! The progress bar on standard error. There is one for the process, so that whichever thread
//! ends it can leave the terminal clean.

use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressStyle};

const STEPS: u64 = 1000;

static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// Shows that `fraction` of the whole plan is done, and what runs now.
pub fn show(fraction: f64, label: &str) {
    let bar = BAR.get_or_init(|| {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {elapsed}");
        ProgressBar::new(STEPS).with_style(style.expect("the template is a constant"))
    });
    bar.set_message(label.to_owned());
    bar.set_position((fraction * STEPS as f64) as u64);
}

/// Calls `print` with the bar out of the way.
pub fn around<T>(print: impl FnOnce() -> T) -> T {
    match BAR.get() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

pub fn clear() {
    // A thread that is panicking may hold the bar's lock.
    if let Some(bar) = BAR.get().filter(|_| !std::thread::panicking()) {
        bar.finish_and_clear();
    }
}
