//! The types that the API takes from `ucs`.

use std::ffi::{c_ulong, c_void};

/// What starting an operation returns: NULL if it is complete, a status if it has failed
/// (`UCS_PTR_IS_ERR`), and otherwise a request.
pub type ucs_status_ptr_t = *mut c_void;

/// Which threads may use a worker.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum ucs_thread_mode {
    /// One thread.
    UCS_THREAD_MODE_SINGLE = 0,
    /// Any thread, one at a time.
    UCS_THREAD_MODE_SERIALIZED = 1,
    /// Any threads at once.
    UCS_THREAD_MODE_MULTI = 2,
    /// The number of modes.
    UCS_THREAD_MODE_LAST = 3,
}

/// Which threads may use a worker.
pub type ucs_thread_mode_t = ucs_thread_mode;

/// Kinds of memory. Only host memory is supported.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum ucs_memory_type {
    /// Ordinary memory.
    UCS_MEMORY_TYPE_HOST = 0,
    /// An NVIDIA GPU's.
    UCS_MEMORY_TYPE_CUDA = 1,
    /// Managed by CUDA.
    UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
    /// An AMD GPU's.
    UCS_MEMORY_TYPE_ROCM = 3,
    /// Managed by ROCm.
    UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
    /// A network adapter's.
    UCS_MEMORY_TYPE_RDMA = 5,
    /// Level Zero's, on the host.
    UCS_MEMORY_TYPE_ZE_HOST = 6,
    /// An Intel GPU's.
    UCS_MEMORY_TYPE_ZE_DEVICE = 7,
    /// Managed by Level Zero.
    UCS_MEMORY_TYPE_ZE_MANAGED = 8,
    /// A Gaudi accelerator's.
    UCS_MEMORY_TYPE_GAUDI = 9,
    /// The number of kinds.
    UCS_MEMORY_TYPE_LAST = 10,
}

/// Kinds of memory. Only host memory is supported.
pub type ucs_memory_type_t = ucs_memory_type;

/// What `ucp_config_print` prints.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum ucs_config_print_flags {
    /// The values.
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    /// The title.
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    /// The help of each setting.
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    /// Hidden settings, of which there are none.
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    /// A setting that is at its default is commented out.
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
}

/// What `ucp_config_print` prints.
pub type ucs_config_print_flags_t = ucs_config_print_flags;

/// An IPv4 or IPv6 socket address.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_sock_addr {
    /// The address.
    pub addr: *const libc::sockaddr,
    /// Its length.
    pub addrlen: libc::socklen_t,
}

/// An IPv4 or IPv6 socket address.
pub type ucs_sock_addr_t = ucs_sock_addr;

/// A word of a CPU set.
pub type ucs_cpu_mask_t = c_ulong;

/// A set of CPUs, for `UCS_CPU_SET` and its kin.
#[repr(C)]
pub struct ucs_cpu_set {
    /// A bit for each CPU.
    pub ucs_bits: [ucs_cpu_mask_t; 16],
}

/// A set of CPUs, for `UCS_CPU_SET` and its kin.
pub type ucs_cpu_set_t = ucs_cpu_set;
