//! The kernel's command interface and the adapter's queue formats, under the names that their headers use.
//!
//! Every constant, and every field whose name does not start with `_`, is also a C assertion:
//! `rucx-adapter layouts` prints them, to be compiled against the installed headers.

#![allow(non_camel_case_types)]

use std::fmt::Write;

/// Declares structures, and `structures`, which writes their assertions.
macro_rules! structures {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        pub(super) fn structures(out: &mut super::Assertions) {$(
            out.structure(stringify!($name), size_of::<$name>());
            $(out.field(stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>());)*
        )*}
    };
}

/// Declares constants, and `constants`, which writes their assertions.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        pub(super) fn constants(out: &mut super::Assertions) {
            $($(out.holds(format_args!("{} == {}u", stringify!($name), $name));)*)*
        }
    };
}

mod mlx5;
mod verbs;

pub use mlx5::*;
pub use verbs::*;

struct Assertions(String);

impl Assertions {
    fn holds(&mut self, claim: std::fmt::Arguments) {
        writeln!(self.0, "_Static_assert({claim}, \"{claim}\");").expect("a string takes any text");
    }

    fn structure(&mut self, name: &str, size: usize) {
        // These travel with their length, and later headers may add to their ends.
        let grows = name.starts_with("mlx5_ib_") || name.starts_with("ib_uverbs_ex_");
        self.holds(format_args!(
            "sizeof(struct {name}) {} {size}",
            if grows { ">=" } else { "==" }
        ));
    }

    fn field(&mut self, name: &str, field: &str, offset: usize, size: usize) {
        if !field.starts_with('_') {
            self.holds(format_args!("offsetof(struct {name}, {field}) == {offset}"));
            self.holds(format_args!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
}

/// A C file that compiles only if the headers agree with this module.
pub fn assertions() -> String {
    let headers = ["stddef.h", "infiniband/mlx5dv.h", "rdma/ib_user_verbs.h", "rdma/mlx5-abi.h"];
    let mut out = Assertions(headers.map(|header| format!("#include <{header}>\n")).concat());
    for write in [verbs::constants, verbs::structures, mlx5::constants, mlx5::structures] {
        write(&mut out);
    }
    out.0
}

/// Reads a structure from the start of `bytes`. What they lack is zero, as the kernel takes it.
pub fn extend<T: zerocopy::FromBytes + zerocopy::IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}
