//! What a loop knows when it is compiled: its worker's thread mode, and whether any flag asks for
//! more than the bare operation.

use std::marker::PhantomData;
use std::sync::Arc;

use ucp::{Endpoint, Error, Fits, Mode, Multi, Serialized, Single, Sink, Source, Window, Worker};

use super::buffers::Buffer;
use super::inbox::{HANDLER, Inbox};

/// One compiled form of the loops.
pub trait Style: 'static {
    /// Buffers are contiguous, waits only spin, and nothing is probed for or verified.
    const IS_PLAIN: bool;

    type Mode: Mode;
    /// A buffer as an operation takes it.
    type Lent<'a>: Source + Sink + Fits<Self::Mode>;

    fn lend(buffer: &Buffer) -> Self::Lent<'_>;

    /// Has the endpoint's failure given to `handler`.
    fn watch(endpoint: &Endpoint<Self::Mode>, handler: impl FnOnce(Error) + Send + 'static);

    /// Has the worker's active messages handled by `inbox`.
    fn deliver_to(worker: &Worker<Self::Mode>, inbox: Arc<Inbox<Self::Mode>>);
}

/// The form for a test with no special flag.
pub enum Plain {}

/// The form that looks at the flags as it runs.
pub struct General<M>(PhantomData<M>);

// Whether a closure fits a mode can be proved only for each mode by name.
macro_rules! style {
    ($style:ty, $is_plain:literal, $mode:ty, $lent:ident, $lend:expr) => {
        impl Style for $style {
            const IS_PLAIN: bool = $is_plain;

            type Mode = $mode;
            type Lent<'a> = &'a $lent;

            #[inline(always)]
            fn lend(buffer: &Buffer) -> &$lent {
                $lend(buffer)
            }

            fn watch(endpoint: &Endpoint<$mode>, handler: impl FnOnce(Error) + Send + 'static) {
                endpoint.set_error_handler(handler);
            }

            fn deliver_to(worker: &Worker<$mode>, inbox: Arc<Inbox<$mode>>) {
                worker.set_am_handler(HANDLER, move |message| inbox.handle(message));
            }
        }
    };
}

style!(Plain, true, Single, Window, Buffer::window);
style!(General<Single>, false, Single, Buffer, std::convert::identity);
style!(General<Serialized>, false, Serialized, Buffer, std::convert::identity);
style!(General<Multi>, false, Multi, Buffer, std::convert::identity);
