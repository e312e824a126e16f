//! What can be sent from and received into.

use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::raw::{Data, Sealed};

/// Bytes in one piece.
///
/// # Safety
/// The bytes stay valid and in place, and no mutable reference to them is used, for as long as the
/// value exists and is not otherwise used, even if it is moved or forgotten.
pub unsafe trait Contiguous {
    /// The bytes.
    fn memory(&self) -> *const [u8];
}

/// Writable bytes in one piece.
///
/// # Safety
/// The bytes stay valid and in place, and no reference to them is used, for as long as the value
/// exists and is not otherwise used, even if it is moved or forgotten.
pub unsafe trait ContiguousMut: Contiguous {
    /// The bytes.
    fn memory_mut(&mut self) -> *mut [u8];
}

/// A [`Source`] or a [`Sink`]. An awaited [`Call`](crate::Call) that has one hands it back.
///
/// It is sealed, and so are they: another type joins them by implementing [`Contiguous`].
pub trait Buffer: Sealed {}

impl<B: Sealed> Buffer for B {}
impl<B: Contiguous> Sealed for B {}

/// What an operation can send from: anything [`Contiguous`], such as `&[u8]`, `Vec<u8>` or `&str`;
/// a [`Vectored`](crate::Vectored) list of those; or a [`Generic`](crate::Generic) datatype.
///
/// # Safety
/// Only rucx implements this; other types implement [`Contiguous`].
pub unsafe trait Source: Buffer {
    /// Describes the bytes, which may be read under the terms of [`Contiguous`].
    #[doc(hidden)]
    fn source(&mut self) -> Data;
}

/// What an operation can receive into: anything [`ContiguousMut`], such as `&mut [u8]` or a
/// `Vec<u8>` up to its length; a [`Vectored`](crate::Vectored) list of those; or a
/// [`Generic`](crate::Generic) datatype.
///
/// # Safety
/// Only rucx implements this; other types implement [`ContiguousMut`].
pub unsafe trait Sink: Buffer {
    /// Describes the room, which may be written under the terms of [`ContiguousMut`].
    #[doc(hidden)]
    fn sink(&mut self) -> Data;
}

// SAFETY: `Contiguous` keeps the bytes valid, in place and readable, as `Source` requires.
unsafe impl<B: Contiguous> Source for B {
    #[inline(always)]
    fn source(&mut self) -> Data {
        let memory = self.memory();
        Data::contiguous(memory.cast_mut().cast(), memory.len())
    }
}

// SAFETY: `ContiguousMut` keeps the bytes valid, in place and unaliased, as `Sink` requires.
unsafe impl<B: ContiguousMut> Sink for B {
    #[inline(always)]
    fn sink(&mut self) -> Data {
        let memory = self.memory_mut();
        Data::contiguous(memory.cast(), memory.len())
    }
}

macro_rules! contiguous {
    ($($(#[$n:ident])? $type:ty),*) => {$(
        // SAFETY: the bytes are behind a pointer, and only this value can change or free them.
        unsafe impl$(<const $n: usize>)? Contiguous for $type {
            #[inline(always)]
            fn memory(&self) -> *const [u8] {
                std::ptr::slice_from_raw_parts(self.as_ptr(), self.len())
            }
        }
    )*};
}

macro_rules! contiguous_mut {
    ($($(#[$n:ident])? $type:ty),*) => {$(
        contiguous!($(#[$n])? $type);

        // SAFETY: the bytes are behind a pointer, and only this value can reach them.
        unsafe impl$(<const $n: usize>)? ContiguousMut for $type {
            #[inline(always)]
            fn memory_mut(&mut self) -> *mut [u8] {
                let len = self.len();
                std::ptr::slice_from_raw_parts_mut(self.as_mut_ptr(), len)
            }
        }
    )*};
}

contiguous! { &[u8], #[N] &[u8; N], &Vec<u8>, &str, &String, String, Arc<[u8]>, Arc<Vec<u8>> }
contiguous_mut! { &mut [u8], #[N] &mut [u8; N], &mut Vec<u8>, Vec<u8>, Box<[u8]> }

/// A buffer whose memory the engine may be using. Moving a `Box` or a reference would claim that
/// nothing else points there; moving this does not.
pub(crate) struct Lent<B>(MaybeUninit<B>);

impl<B> Lent<B> {
    #[inline(always)]
    pub fn new(buffer: B, describe: impl FnOnce(&mut B) -> Data) -> (Self, Data) {
        let mut lent = Self(MaybeUninit::new(buffer));
        // SAFETY: the buffer was initialised on the line above.
        let data = describe(unsafe { lent.0.assume_init_mut() });
        (lent, data)
    }

    #[inline(always)]
    pub fn into_inner(self) -> B {
        // SAFETY: `new` initialised the buffer, and `ManuallyDrop` prevents a second drop.
        unsafe { std::mem::ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Lent<B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `new` initialised the buffer, and `into_inner` skips this destructor.
        unsafe { self.0.assume_init_drop() }
    }
}
