//! Messages that the worker holds: unexpected ones, active messages, and pieces of streams.
//!
//! ```text
//! | Meta, padded to DATA_OFFSET | payload | header of an active message |
//! ```

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use ucs::list::{Link, Linked};
use ucs::pool::Pool;
use uct::Payload;

use super::{DepositKey, EndpointKey, PeerKey};
use crate::protocol::Offer;
use crate::request::{Data, Handle};

pub(crate) const DATA_OFFSET: usize = 128;
/// Larger messages are allocated one by one.
const LARGEST_POOLED: usize = 1 << 20;

/// What the sender is waiting for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sender {
    Nothing,
    /// To hear that its request with this id was matched.
    Match(u64),
    /// To be asked for the payload, which is not here. In its place are the keys to it, if any.
    Offer(Offer),
    /// Nothing any more. The payload, of this length, is in a deposit.
    Deposit(DepositKey, usize),
}

/// The role of the link by which the matcher finds a message by its tag.
pub(crate) struct ByTag;

#[repr(C)]
pub(crate) struct Meta {
    link: MaybeUninit<Link<Meta>>,
    by_tag: MaybeUninit<Link<Meta>>,
    /// The tag, or the id of an active message.
    pub tag: u64,
    pub peer: PeerKey,
    /// Where an active message's reply goes; null if it wants none.
    pub reply: EndpointKey,
    pub sender: Sender,
    /// It counts against the worker's budget.
    pub is_charged: bool,
    /// If it is an offer of an active message, it is one only for lack of credit.
    pub wants_eager: bool,
    class: u8,
    header_len: u32,
    /// The payload that is here is `start..end`.
    start: usize,
    end: usize,
    capacity: usize,
}

const _: () = assert!(size_of::<Meta>() <= DATA_OFFSET);

// SAFETY: the offset is that of a link with no other role.
unsafe impl Linked for Meta {
    const LINK_OFFSET: usize = std::mem::offset_of!(Meta, link);
}

// SAFETY: the offset is that of a link with no other role.
unsafe impl Linked<ByTag> for Meta {
    const LINK_OFFSET: usize = std::mem::offset_of!(Meta, by_tag);
}

impl Meta {
    /// The length of the message's payload, whether it is here or not.
    #[inline]
    pub fn len(&self) -> usize {
        match self.sender {
            Sender::Offer(offer) => offer.len,
            Sender::Deposit(_, len) => len,
            _ => self.end - self.start,
        }
    }

    /// Whether one copy into an unused buffer is all that receiving it takes.
    #[inline(always)]
    pub fn is_ready_for(&self, data: &Data) -> bool {
        matches!(self.sender, Sender::Nothing) && data.has_room_in_place(self.len())
    }
}

/// The only handle to a held message. It must go back to its [`Store`].
#[must_use]
pub(crate) struct Stored(NonNull<Meta>);

impl Stored {
    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.0.as_ptr().cast::<u8>().wrapping_add(DATA_OFFSET)
    }

    /// The bytes that it has room for, with its header.
    #[inline]
    pub fn size(&self) -> usize {
        self.capacity + self.header_len as usize
    }

    /// The payload that is here.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: that range was written, and changes only through `&mut self`.
        unsafe { std::slice::from_raw_parts(self.data().add(self.start), self.end - self.start) }
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        // SAFETY: the header was written when the message was made.
        unsafe {
            std::slice::from_raw_parts(self.data().add(self.capacity), self.header_len as usize)
        }
    }

    /// The payload that is still to come.
    #[inline]
    pub fn missing(&self) -> usize {
        self.capacity - self.end
    }

    /// Appends as much as is missing.
    #[inline(always)]
    pub fn append(&mut self, bytes: Payload<'_>) {
        let len = bytes.len().min(self.missing());
        // SAFETY: `len` bytes are in the payload, and fit.
        unsafe { ucs::cpu::copy(bytes.as_ptr(), self.data().add(self.end), len) };
        self.end += len;
    }

    /// # Safety
    /// All of the payload was written through [`data`](Self::data).
    pub unsafe fn assume_filled(&mut self) {
        self.end = self.capacity;
    }

    /// Drops bytes from the front.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.start = (self.start + len).min(self.end);
    }

    /// Moves what is left of the payload to [`data`](Self::data).
    pub fn compact(&mut self) {
        if self.start > 0 {
            // SAFETY: both ranges lie in the payload.
            unsafe { self.data().copy_from(self.data().add(self.start), self.end - self.start) };
            (self.start, self.end) = (0, self.end - self.start);
        }
    }
}

impl Deref for Stored {
    type Target = Meta;

    #[inline(always)]
    fn deref(&self) -> &Meta {
        // SAFETY: the handle owns the memory.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Stored {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Meta {
        // SAFETY: the handle owns the memory.
        unsafe { self.0.as_mut() }
    }
}

// SAFETY: a stored message has one handle, and stays in place until that goes back to the store.
unsafe impl Handle for Stored {
    type Element = Meta;

    #[inline(always)]
    fn into_raw(self) -> NonNull<Meta> {
        self.0
    }

    #[inline(always)]
    unsafe fn from_raw(meta: NonNull<Meta>) -> Self {
        Self(meta)
    }
}

/// Pools for held messages, four sizes to each doubling.
#[derive(Default)]
pub(crate) struct Store(Vec<Pool>);

/// The index of the pool for this many bytes, which are at least `DATA_OFFSET`. It is below 256, and
/// past that of every pool for a size above `LARGEST_POOLED`.
#[inline(always)]
fn class_of(size: usize) -> usize {
    let lines = (size - 1) / 64;
    let shift = (lines | 4).ilog2() as usize - 2;
    4 * shift + (lines >> shift)
}

fn size_of_class(class: usize) -> usize {
    let shift = (class / 4).saturating_sub(1);
    ((class - 4 * shift + 1) << shift) * 64
}

fn layout(size: usize) -> Option<std::alloc::Layout> {
    std::alloc::Layout::from_size_align(size, 64).ok()
}

impl Store {
    /// An empty message with room for `capacity` bytes, or `None` when memory has run out.
    #[inline(always)]
    pub fn get(&mut self, capacity: usize, header: Payload<'_>) -> Option<Stored> {
        let (size, header_len) =
            (capacity.checked_add(DATA_OFFSET + header.len())?, header.len().try_into().ok()?);
        let class = class_of(size);
        let memory = match self.0.get_mut(class) {
            Some(pool) => pool.get()?,
            None => self.allocate(size)?,
        };
        let (stored, class) = (Stored(memory.cast()), class as u8);
        let (tag, peer, reply, is_charged, wants_eager, start, end) = Default::default();
        let (link, by_tag, sender) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), Sender::Nothing);
        // SAFETY: the memory is aligned, and has room for all three parts.
        unsafe {
            stored.0.write(Meta {
                link,
                by_tag,
                tag,
                peer,
                reply,
                sender,
                is_charged,
                wants_eager,
                class,
                header_len,
                start,
                end,
                capacity,
            });
            if !header.is_empty() {
                stored.data().add(capacity).copy_from_nonoverlapping(header.as_ptr(), header.len());
            }
        }
        Some(stored)
    }

    /// Memory of a size that has no pool, or none yet.
    #[cold]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        if size > LARGEST_POOLED {
            // SAFETY: the size is not zero.
            return NonNull::new(unsafe { std::alloc::alloc(layout(size)?) });
        }
        self.0.extend((self.0.len()..=class_of(size)).map(|class| Pool::new(size_of_class(class))));
        self.0.last_mut()?.get()
    }

    /// Takes back a message. Each engine has one store, and its messages never leave it.
    #[inline(always)]
    pub fn put(&mut self, stored: Stored) {
        // SAFETY: `get` took the memory from this pool, or allocated it with this layout.
        unsafe {
            if let Some(pool) = self.0.get_mut(usize::from(stored.class)) {
                pool.put(stored.0.cast());
            } else if let Some(layout) = layout(DATA_OFFSET + stored.size()) {
                std::alloc::dealloc(stored.0.as_ptr().cast(), layout);
            }
        }
    }

    pub fn trim(&mut self) {
        self.0.iter_mut().for_each(Pool::trim);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_gets_the_smallest_class_that_holds_it() {
        for size in (DATA_OFFSET..=LARGEST_POOLED).step_by(7) {
            let class = class_of(size);
            assert!(size_of_class(class) >= size && size_of_class(class - 1) < size, "{size}");
        }
    }
}
