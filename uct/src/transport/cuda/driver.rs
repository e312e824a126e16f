//! The CUDA driver's library, which is found at run time and never unloaded.
//!
//! The names carry the versions that NVIDIA's header gives them, since the plain name of such a
//! function is that of its 32-bit form. `tests/cuda/binding` checks this file against that header. The
//! crate `cudarc` is not used, because it panics if the library or one of its functions is missing.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::{Error, Result, Status};

use crate::api::memory::IpcHandle;

const LIBRARY: &CStr = c"libcuda.so.1";

/// A `CUcontext` or a `CUstream`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

pub const POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub const POINTER_ATTRIBUTE_SYNC_MEMOPS: c_uint = 6;
pub const POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;
pub const POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;
pub const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
pub const MEMORYTYPE_DEVICE: c_uint = 2;
pub const MEM_ATTACH_GLOBAL: c_uint = 1;
pub const MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_uint = 124;
pub const MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;
pub const CTX_SYNC_MEMOPS: c_uint = 128;
const STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub const ERROR_NOT_INITIALIZED: c_int = 3;
pub const ERROR_STUB_LIBRARY: c_int = 34;
pub const ERROR_INVALID_CONTEXT: c_int = 201;
pub const ERROR_CONTEXT_IS_DESTROYED: c_int = 709;
const ERROR_OUT_OF_MEMORY: c_int = 2;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Each function returns a `CUresult`. An old driver lacks some, which fails only their calls.
        #[expect(non_snake_case)]
        pub struct Driver {
            $(pub $name: Option<unsafe extern "C" fn($($argument),*) -> c_int>,)*
        }

        impl Driver {
            /// # Safety
            /// The handle is that of the library.
            unsafe fn resolve(handle: *mut c_void) -> Self {
                // SAFETY: each name has the signature that is given for it, and a null pointer
                // becomes `None`.
                unsafe {
                    Self {
                        $($name: std::mem::transmute_copy(
                            &libc::dlsym(handle, concat!(stringify!($name), "\0").as_ptr().cast())
                        ),)*
                    }
                }
            }
        }
    };
}

// A `CUdeviceptr` is passed as a pointer or as a number, whichever its caller has.
functions! {
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetId(Handle, *mut u64);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuPointerGetAttributes(c_uint, *const c_uint, *const *mut c_void, *const u8);
    cuMemAlloc_v2(*mut *mut u8, usize);
    cuMemAllocManaged(*mut *mut u8, usize, c_uint);
    cuMemFree_v2(*mut u8);
    cuMemHostRegister_v2(*mut u8, usize, c_uint);
    cuMemHostUnregister(*mut u8);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuMemcpyAsync(*mut u8, *const u8, usize, Handle);
    cuMemGetAddressRange_v2(*mut u64, *mut u64, *const u8);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle_v2(*mut usize, IpcHandle, c_uint);
    cuIpcCloseMemHandle(usize);
    cuCtxGetFlags(*mut c_uint);
    cuCtxSetFlags(c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    cuPointerSetAttribute(*const c_uint, c_uint, *const u8);
    cuMemGetHandleForAddressRange(*mut c_int, usize, usize, c_uint, u64);
}

/// Calls a function of the driver, and gives an error that names it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check($driver.$name.map(|it| it($($argument),*)), stringify!($name))
    };
}

pub(super) use call;

static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// The driver, if this process has loaded it.
    #[inline]
    pub fn loaded() -> Option<&'static Self> {
        DRIVER.get().or_else(|| has_appeared().then(Self::load)?.ok())
    }

    /// A failure is not remembered, since the program may yet load the library by its path.
    pub fn load() -> Result<&'static Self> {
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // SAFETY: the name is a C string.
        let handle = unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            let why = format!("cannot load {}", LIBRARY.to_string_lossy());
            return Err(Error::new(Status::Unsupported, why));
        }
        // SAFETY: the handle is that of the library.
        Ok(DRIVER.get_or_init(|| unsafe { Self::resolve(handle) }))
    }

    /// The outcome of a call, whose result is `None` if the driver lacks the function.
    #[inline]
    pub fn check(&self, result: Option<c_int>, function: &str) -> Result<()> {
        if result == Some(0) { Ok(()) } else { Err(self.error(result, function)) }
    }

    #[cold]
    fn error(&self, result: Option<c_int>, function: &str) -> Error {
        let Some(result) = result else {
            return Error::new(Status::Unsupported, format!("the CUDA driver has no {function}"));
        };
        let mut name = std::ptr::null();
        // SAFETY: the call stores null or a static C string.
        let name = unsafe {
            self.cuGetErrorName.inspect(|it| _ = it(result, &mut name));
            if name.is_null() { c"an error" } else { CStr::from_ptr(name) }
        };
        let status = if result == ERROR_OUT_OF_MEMORY { Status::NoMemory } else { Status::IoError };
        Error::new(
            status,
            format!("{function} has failed with {} ({result})", name.to_string_lossy()),
        )
    }

    /// Makes calls with a context current, and then restores the thread's own. They do not disturb a
    /// graph that another thread is capturing.
    pub fn within<T>(&self, context: Handle, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver checks the handle, and stores one value at each pointer.
        unsafe {
            call!(self, cuCtxPushCurrent_v2(context))?;
            let mut exchange = || self.cuThreadExchangeStreamCaptureMode.map(|it| it(&mut mode));
            let (is_relaxed, outcome) = (exchange() == Some(0), calls());
            if is_relaxed {
                exchange();
            }
            let _ = call!(self, cuCtxPopCurrent_v2(&mut Handle::default()));
            outcome
        }
    }
}

/// Whether the driver is among the libraries that the process has loaded. Unless one has been added
/// since the last search, this looks at the first only.
fn has_appeared() -> bool {
    /// The loader's count of added libraries at the last search that found nothing.
    static SEARCHED: AtomicU64 = AtomicU64::new(0);
    const FOUND: c_int = 1;
    const UNCHANGED: c_int = 2;

    unsafe extern "C" fn visit(it: *mut libc::dl_phdr_info, _: usize, adds: *mut c_void) -> c_int {
        // SAFETY: the loader passes a library with its name, and the pointer that it was given.
        let (library, adds) = unsafe { (&*it, &mut *adds.cast::<u64>()) };
        *adds = library.dlpi_adds;
        if *adds == SEARCHED.load(Ordering::Relaxed) {
            return UNCHANGED;
        }
        // SAFETY: a library's name is a C string, which is empty for the program.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) }.to_bytes();
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        if file.starts_with(b"libcuda.so") { FOUND } else { 0 }
    }

    let mut adds = 0u64;
    // SAFETY: `visit` takes the pointer for that of a `u64`.
    let is_found = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut adds).cast()) } == FOUND;
    if !is_found {
        SEARCHED.store(adds, Ordering::Relaxed);
    }
    is_found
}
