//! The memory of the requests that the application does not supply.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use ucs::pool::Pool;

use crate::core::Request;

/// The first word of a free request, which means nothing once the request is complete.
type Next = Option<NonNull<Request>>;

/// A pool of requests, each with room behind it for its API's fields. Dropping it frees them all.
pub struct RequestPool {
    free: Cell<Next>,
    chunks: RefCell<Pool>,
}

impl RequestPool {
    /// An empty pool of requests of `size` bytes, which are aligned to 64.
    pub fn new(size: usize) -> Self {
        Self { free: Cell::new(None), chunks: RefCell::new(Pool::new(size)) }
    }

    /// Takes a request that was freed. All but its first word is as it was left.
    #[inline(always)]
    pub fn reuse(&self) -> Next {
        let request = self.free.get()?;
        // SAFETY: `put` wrote the word, and the request has been free since.
        self.free.set(unsafe { request.cast::<Next>().read() });
        Some(request)
    }

    /// Takes uninitialised memory for a request, or gives `None` when memory has run out.
    #[cold]
    pub fn allocate(&self) -> Next {
        self.chunks.borrow_mut().get().map(NonNull::cast)
    }

    /// # Safety
    /// The request is from this pool, is complete, and is not free already.
    #[inline(always)]
    pub unsafe fn put(&self, request: NonNull<Request>) {
        // SAFETY: the request is complete and from this pool, so nothing else uses its first word.
        unsafe { request.cast::<Next>().write(self.free.replace(Some(request))) };
    }

    /// Forgets what the free requests held, and releases the memory that has long been unused.
    pub fn trim(&self) {
        let mut chunks = self.chunks.borrow_mut();
        // SAFETY: each free request came from `chunks`, and has just left the list.
        std::iter::from_fn(|| self.reuse()).for_each(|free| unsafe { chunks.put(free.cast()) });
        chunks.trim();
    }
}
