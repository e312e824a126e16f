//! Settings.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use ucs::Status;
use ucs::config::Origin;

use crate::abi::ucs_config_print_flags::*;
use crate::abi::{ucp_config_t, ucs_config_print_flags_t};
use crate::ffi::{self, live, place, status_of};

/// Settings.
pub struct ucp_config(pub(crate) ucp::Config);

/// Reads the settings from the `ucx.conf` files, then from `filename` if that is given and exists, and
/// then from the environment. With the `env_prefix` `MPI`, `MPI_UCX_TLS` overrides `UCX_TLS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> Status {
    status_of(|| {
        // SAFETY: each string is null or a C string, and `config_p` is null or writable.
        let (prefix, file, result) =
            unsafe { (ffi::text(env_prefix), ffi::text(filename), place(config_p)?) };
        let mut config = ucp::Config::from_env_with_prefix(&prefix.unwrap_or_default())?;
        match file.map(|file| config.read_file(file)) {
            Some(Err(error)) if error.status() != Status::NoElem => return Err(error),
            _ => result.write(Box::into_raw(Box::new(ucp_config(config)))),
        };
        Ok(())
    })
}

/// Frees settings. The contexts that were made with them are not affected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    if !config.is_null() {
        // SAFETY: `config` is the box that `ucp_config_read` made, and is not used again.
        drop(unsafe { Box::from_raw(config) });
    }
}

/// Overrides a setting, named without `UCX_`. One of UCX's that means nothing here is ignored, and any
/// other unknown name gives `UCS_ERR_NO_ELEM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: `config` is null or live and not shared, and each string is null or a C string.
    status_of(|| match unsafe { (config.as_mut(), ffi::text(name), ffi::text(value)) } {
        (Some(config), Some(name), Some(value)) => config.0.set(&name, &value).map(|_| ()),
        _ => Err(ffi::invalid(
            "cannot change a setting: the settings, the name or the value is NULL",
        )),
    })
}

/// Prints the settings, as a `ucx.conf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut libc::FILE,
    title: *const c_char,
    print_flags: MaybeUninit<ucs_config_print_flags_t>,
) {
    // SAFETY: `config` is null or live, `stream` is null or open, and `title` is null or a C
    // string.
    unsafe {
        let (Ok(config), flags) = (live(config, "settings"), ffi::number(print_flags)) else {
            return;
        };
        if has!(flags, UCS_CONFIG_PRINT_HEADER) {
            ffi::print_comment(
                stream,
                format_args!("\n{}\n\n", ffi::text(title).unwrap_or("rucx".into())),
            );
        }
        for entry in config.0.entries().filter(|_| has!(flags, UCS_CONFIG_PRINT_CONFIG)) {
            if has!(flags, UCS_CONFIG_PRINT_DOC) {
                ffi::print_comment(
                    stream,
                    format_args!("\n{}\nsyntax: {}", entry.help(), entry.syntax()),
                );
            }
            let is_quiet =
                has!(flags, UCS_CONFIG_PRINT_COMMENT_DEFAULT) && *entry.origin() == Origin::Default;
            ffi::print(
                stream,
                &format!("{}{}\n", if is_quiet { "# " } else { "" }, entry.assignment()),
            );
        }
    }
}
