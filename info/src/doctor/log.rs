//! Keeps the library's warnings and errors, from all its threads, so that they become findings.

use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};
use ucs::sync::lock;

static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, message: &dyn std::fmt::Debug| {
            lock(&LOGGED).push(format!("{message:?}"));
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

pub fn capture() {
    // This fails only if a subscriber is installed already.
    let _ = tracing::subscriber::set_global_default(Collector);
}

/// What has been logged since the last call.
pub fn take() -> Vec<String> {
    std::mem::take(&mut lock(&LOGGED))
}
