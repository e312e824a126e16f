//! Symbols that exist only so that a library which names them can be loaded: the C API of UCT,
//! which Open MPI's `btl/uct` links, and the internals of `libucs` that UCC links.
//!
//! Each function logs that it is not implemented, and fails. None reads its arguments, so none
//! declares them: on every supported system, the caller cleans them up.

use std::ffi::{c_uint, c_void};

use ucs::Status;

use crate::ffi::{place, status_of};
use crate::services::Names;

#[cold]
fn explain(name: &str) {
    ucs::error!(
        "{name} is not implemented: rucx offers the UCP API, and not UCT's or the internals of libucs"
    );
}

macro_rules! absent {
    ($type:ty = $failure:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            explain(stringify!($name));
            $failure
        }
    )*};
}

absent! {
    Status = Status::NotImplemented;
    ucs_async_context_create ucs_config_clone_allow_list ucs_config_clone_array
    ucs_config_clone_int ucs_config_clone_log_comp ucs_config_clone_string
    ucs_config_clone_table ucs_config_clone_uint ucs_config_clone_ulong
    ucs_config_parser_fill_opts ucs_config_parser_set_value ucs_mpool_hugetlb_malloc
    ucs_mpool_init ucs_profile_init uct_component_query uct_ep_connect_to_ep uct_ep_create
    uct_ep_get_address uct_iface_get_address uct_iface_get_device_address uct_iface_open
    uct_iface_query uct_iface_set_am_handler uct_md_config_read uct_md_iface_config_read
    uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack uct_md_open uct_md_query
    uct_md_query_tl_resources uct_rkey_release uct_rkey_unpack uct_worker_create
}

// These return a pointer, a number or a truth value, and zero is the failure of each.
absent! {
    usize = 0;
    ucs_config_sprintf_allow_list ucs_config_sprintf_array ucs_config_sprintf_bitmap
    ucs_config_sprintf_bool ucs_config_sprintf_enum ucs_config_sprintf_memunits
    ucs_config_sprintf_string ucs_config_sprintf_uint ucs_config_sprintf_ulong
    ucs_config_sprintf_ulunits ucs_config_sscanf_allow_list ucs_config_sscanf_array
    ucs_config_sscanf_bitmap ucs_config_sscanf_bool ucs_config_sscanf_enum
    ucs_config_sscanf_memunits ucs_config_sscanf_string ucs_config_sscanf_table
    ucs_config_sscanf_uint ucs_config_sscanf_ulong ucs_config_sscanf_ulunits ucs_get_system_id
    ucs_memunits_range_str ucs_memunits_to_str ucs_mpool_get
}

absent! {
    () = ();
    ucs_async_context_destroy ucs_config_doc_nop ucs_config_help_allow_list
    ucs_config_help_array ucs_config_help_bitmap ucs_config_help_enum ucs_config_help_generic
    ucs_config_help_table ucs_config_parser_print_opts ucs_config_parser_release_opts
    ucs_config_release_allow_list ucs_config_release_array ucs_config_release_nop
    ucs_config_release_string ucs_config_release_table ucs_mpool_cleanup ucs_mpool_hugetlb_free
    ucs_mpool_params_reset ucs_mpool_put ucs_profile_cleanup ucs_recursive_spinlock_destroy
    ucs_spinlock_destroy uct_config_release uct_ep_destroy uct_iface_close uct_md_close
    uct_release_tl_resource_list uct_worker_destroy
}

/// Says that there are no UCT components, after which a consumer calls nothing else of that API.
///
/// # Safety
/// Each pointer is null or writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn uct_query_components(
    components: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    status_of(|| {
        // SAFETY: `components` and `count` are null or writable.
        let (components, count) = unsafe { (place(components)?, place(count)?) };
        components.write(std::ptr::null_mut());
        count.write(0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn uct_release_component_list(_components: *mut c_void) {}

// The tables have the sizes of UCX's, since the loader may copy them.

#[unsafe(no_mangle)]
static void_class: Names<5> = Names::new(&[c"void"]);

#[unsafe(no_mangle)]
static ucs_config_array_string: Names<8> = Names::new(&[]);

#[unsafe(no_mangle)]
static ucs_log_level_names: Names<14> = Names::new(&[
    c"FATAL", c"ERROR", c"WARN", c"DIAG", c"INFO", c"DEBUG", c"TRACE", c"REQ", c"DATA", c"ASYNC",
    c"FUNC", c"POLL",
]);

#[unsafe(no_mangle)]
static ucs_profile_mode_names: Names<3> = Names::new(&[c"accum", c"log"]);
