//! A worker's requests. Each keeps the application's area as it was left, from `request_init` until
//! `request_cleanup`. Applications point into those areas, so the pool never shrinks.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr::NonNull;

use ucp::raw::Request;
use ucs::{Error, Result, Status};

use crate::abi::*;
use crate::ffi;

/// The application's part of each request.
#[derive(Clone, Copy)]
pub(crate) struct Area {
    /// The bytes before the area.
    offset: usize,
    whole: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

impl Area {
    pub fn new(
        offset: usize,
        size: usize,
        init: ucp_request_init_callback_t,
        cleanup: ucp_request_cleanup_callback_t,
    ) -> Result<Self> {
        let whole = Layout::from_size_align(size.saturating_add(offset), 64);
        let whole =
            whole.map_err(|_| ffi::invalid(format!("a request cannot have {size} bytes")))?;
        Ok(Self { offset, whole, init, cleanup })
    }

    fn within(&self, request: NonNull<Request>) -> *mut c_void {
        request.as_ptr().wrapping_byte_add(self.offset).cast()
    }
}

/// The first word of a free request, which is the engine's and means nothing after completion.
type Next = Option<NonNull<Request>>;

pub(crate) struct Pool {
    free: Cell<Next>,
    all: RefCell<HashSet<NonNull<Request>>>,
    area: Area,
    has_reported: Cell<bool>,
}

impl Pool {
    pub fn new(area: Area) -> Self {
        Self {
            free: Cell::new(None),
            all: RefCell::default(),
            area,
            has_reported: Cell::new(false),
        }
    }

    /// Room for a header, or `None` when memory has run out.
    #[inline(always)]
    pub fn get(&self) -> Next {
        self.reuse().or_else(|| self.grow())
    }

    /// Takes a free request, if there is one. Calls none of the application's functions.
    #[inline(always)]
    pub fn reuse(&self) -> Next {
        let header = self.free.get()?;
        // SAFETY: `put` wrote the word, and the request has been free since.
        self.free.set(unsafe { header.cast::<Next>().read() });
        Some(header)
    }

    #[cold]
    fn grow(&self) -> Next {
        self.all.borrow_mut().try_reserve(1).ok()?;
        // SAFETY: the size is not zero.
        let header = NonNull::new(unsafe { alloc::alloc_zeroed(self.area.whole) })?.cast();
        self.all.borrow_mut().insert(header);
        if let Some(init) = self.area.init {
            // SAFETY: the area has the size that the application asked for.
            unsafe { init(self.area.within(header)) };
        }
        Some(header)
    }

    /// # Safety
    /// The request is from this pool, is complete, and is not free already.
    #[inline(always)]
    pub unsafe fn put(&self, header: NonNull<Request>) {
        // SAFETY: the request is complete and from this pool, so nothing else uses its first word.
        unsafe { header.cast::<Next>().write(self.free.replace(Some(header))) };
    }

    #[cold]
    pub fn owns(&self, header: NonNull<Request>) -> bool {
        self.all.borrow().contains(&header)
    }

    /// Logs the first failure that the application has no request or callback to learn of.
    #[cold]
    pub fn report_unwatched(&self, error: Error) {
        if error.status() != Status::Canceled && !self.has_reported.replace(true) {
            ucs::warn!(
                "an operation failed after its request was freed: {error} (later ones are not logged)"
            );
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for header in self.all.take() {
            // SAFETY: the engine has let go of every request, and each was allocated with this
            // layout.
            unsafe {
                if let Some(cleanup) = self.area.cleanup {
                    cleanup(self.area.within(header));
                }
                alloc::dealloc(header.as_ptr().cast(), self.area.whole);
            }
        }
    }
}
