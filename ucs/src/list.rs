//! Intrusive queues: the links live in the elements, so queueing never allocates.
//!
//! A list is circular and its head is one pointer. No element points at the head, so a list may be
//! moved, and a table of lists costs one word a bucket.

use std::marker::PhantomData;
use std::ptr::NonNull;

/// The part of an element that a [`List`] owns while the element is on it.
#[derive(Debug)]
#[repr(C)]
pub struct Link<T> {
    next: NonNull<T>,
    previous: NonNull<T>,
}

/// An element with a [`Link`]. `Role` tells several links of one element apart.
///
/// # Safety
/// `LINK_OFFSET` is the offset of a `Link<Self>`, which may be uninitialised, that no other role
/// uses.
pub unsafe trait Linked<Role = ()>: Sized {
    /// Where the link is, from [`std::mem::offset_of`].
    const LINK_OFFSET: usize;
}

/// A first-in, first-out queue with removal from the middle in constant time. It does not own its
/// elements.
#[derive(Debug)]
pub struct List<T: Linked<Role>, Role = ()> {
    head: Option<NonNull<T>>,
    role: PhantomData<Role>,
}

impl<T: Linked<Role>, Role> Default for List<T, Role> {
    #[inline]
    fn default() -> Self {
        Self { head: None, role: PhantomData }
    }
}

impl<T: Linked<Role>, Role> List<T, Role> {
    #[inline(always)]
    fn link(element: NonNull<T>) -> *mut Link<T> {
        element.as_ptr().wrapping_byte_add(T::LINK_OFFSET).cast()
    }

    /// Whether the list has no element.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    /// The oldest element.
    #[inline(always)]
    pub fn front(&self) -> Option<NonNull<T>> {
        self.head
    }

    /// Appends an element.
    ///
    /// # Safety
    /// The element is on no list in this role. Until it is removed it stays valid and in place, and
    /// nothing else touches its link.
    #[inline(always)]
    pub unsafe fn push_back(&mut self, element: NonNull<T>) {
        // SAFETY: the new element is valid, as this function requires, and the others stay valid
        // while they are on the list.
        unsafe {
            let Some(head) = self.head else {
                Self::link(element).write(Link { next: element, previous: element });
                self.head = Some(element);
                return;
            };
            let tail = (*Self::link(head)).previous;
            Self::link(element).write(Link { next: head, previous: tail });
            (*Self::link(tail)).next = element;
            (*Self::link(head)).previous = element;
        }
    }

    /// Puts an element before all others.
    ///
    /// # Safety
    /// As for [`push_back`](Self::push_back).
    #[inline(always)]
    pub unsafe fn push_front(&mut self, element: NonNull<T>) {
        // SAFETY: the element is on no list and stays valid and in place, as this function
        // requires.
        unsafe { self.push_back(element) };
        self.head = Some(element);
    }

    /// Takes an element off the list.
    ///
    /// # Safety
    /// The element is on this list.
    #[inline(always)]
    pub unsafe fn remove(&mut self, element: NonNull<T>) {
        // SAFETY: the element and its neighbours are on the list, and so valid.
        unsafe {
            let Link { next, previous } = Self::link(element).read();
            if next == element {
                self.head = None;
                return;
            }
            (*Self::link(previous)).next = next;
            (*Self::link(next)).previous = previous;
            if self.head == Some(element) {
                self.head = Some(next);
            }
        }
    }

    /// Takes the oldest element off the list.
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<NonNull<T>> {
        let head = self.head?;
        // SAFETY: the head is on this list.
        unsafe { self.remove(head) };
        Some(head)
    }

    /// Takes out the element of a list that has exactly one.
    #[inline(always)]
    pub fn pop_only(&mut self) -> Option<NonNull<T>> {
        // SAFETY: the head is in the list, so its link is valid.
        self.head.take_if(|head| unsafe { (*Self::link(*head)).next } == *head)
    }

    /// The elements, oldest first.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = NonNull<T>> + '_ {
        let mut cursor = self.head;
        std::iter::from_fn(move || {
            let element = cursor?;
            // SAFETY: the element is on the list, which the borrow keeps unchanged.
            let next = unsafe { (*Self::link(element)).next };
            cursor = Some(next).filter(|&next| Some(next) != self.head);
            Some(element)
        })
    }

    /// Puts an element in its place in a sorted list: behind those for which `is_ahead` holds. It
    /// searches from both ends at once.
    ///
    /// # Safety
    /// As for [`push_back`](Self::push_back).
    pub unsafe fn insert(&mut self, element: NonNull<T>, is_ahead: impl Fn(NonNull<T>) -> bool) {
        // SAFETY: the element is on no list, as this function requires, and all others are on this one.
        unsafe {
            let Some(head) = self.head.filter(|&head| is_ahead(head)) else {
                return self.push_front(element);
            };
            let (mut forward, mut backward) = (head, head);
            // The search from the back ends at the head at the latest.
            let next = loop {
                if is_ahead((*Self::link(backward)).previous) {
                    break backward;
                }
                (forward, backward) =
                    ((*Self::link(forward)).next, (*Self::link(backward)).previous);
                if !is_ahead(forward) {
                    break forward;
                }
            };
            // The list is circular, so the back of the one that starts at `next` is the place.
            self.head = Some(next);
            self.push_back(element);
            self.head = Some(head);
        }
    }

    /// Moves the elements that `selected` picks to a new list, keeping their order.
    pub fn extract(&mut self, mut selected: impl FnMut(NonNull<T>) -> bool) -> Self {
        let (mut rest, mut picked) = (std::mem::take(self), Self::default());
        while let Some(element) = rest.pop_front() {
            let list = if selected(element) { &mut picked } else { &mut *self };
            // SAFETY: the element was just taken off its list, and `push_back` required it to stay
            // valid and in place while it is queued.
            unsafe { list.push_back(element) };
        }
        picked
    }
}
