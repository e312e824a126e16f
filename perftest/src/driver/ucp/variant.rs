//! What a loop knows when it is compiled: its worker's thread mode, and whether any flag asks for
//! more than the bare operation.

use std::marker::PhantomData;
use std::sync::Arc;

use ucp::{Endpoint, Error, Fits, Mode, Multi, Serialized, Single, Sink, Source, Window, Worker};

use super::buffers::Buffer;
use super::inbox::{HANDLER, Inbox};

/// One compiled variant of the loops.
pub trait Variant: 'static {
    /// Buffers are contiguous, waits only spin, and nothing is probed for or verified.
    const IS_PLAIN: bool;

    type Mode: Mode;
    /// A buffer as an operation takes it.
    type Borrowed<'a>: Source + Sink + Fits<Self::Mode>;

    fn borrow(buffer: &Buffer) -> Self::Borrowed<'_>;

    /// Makes `handler` the endpoint's error handler.
    fn set_error_handler(
        endpoint: &Endpoint<Self::Mode>,
        handler: impl FnOnce(Error) + Send + 'static,
    );

    /// Makes `inbox` handle the worker's active messages.
    fn set_am_handler(worker: &Worker<Self::Mode>, inbox: Arc<Inbox<Self::Mode>>);
}

/// The variant for a test with no special flag.
pub enum Plain {}

/// The variant that checks the flags as it runs.
pub struct General<M>(PhantomData<M>);

// Whether a closure fits a mode can be proved only for each mode by name.
macro_rules! variant {
    ($variant:ty, $is_plain:literal, $mode:ty, $borrowed:ident, $borrow:expr) => {
        impl Variant for $variant {
            const IS_PLAIN: bool = $is_plain;

            type Mode = $mode;
            type Borrowed<'a> = &'a $borrowed;

            #[inline(always)]
            fn borrow(buffer: &Buffer) -> &$borrowed {
                $borrow(buffer)
            }

            fn set_error_handler(
                endpoint: &Endpoint<$mode>,
                handler: impl FnOnce(Error) + Send + 'static,
            ) {
                endpoint.set_error_handler(handler);
            }

            fn set_am_handler(worker: &Worker<$mode>, inbox: Arc<Inbox<$mode>>) {
                worker.set_am_handler(HANDLER, move |message| inbox.handle(message));
            }
        }
    };
}

variant!(Plain, true, Single, Window, Buffer::window);
variant!(General<Single>, false, Single, Buffer, std::convert::identity);
variant!(General<Serialized>, false, Serialized, Buffer, std::convert::identity);
variant!(General<Multi>, false, Multi, Buffer, std::convert::identity);
