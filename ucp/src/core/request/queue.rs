//! A safe edge for intrusive lists: a queue that owns the unique handles of its elements.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use ucs::list::{Linked, List};

/// A handle that can be turned into a pointer and back.
///
/// # Safety
/// There is one handle for each element, and the element stays valid and in place while it exists,
/// also as a pointer.
pub(crate) unsafe trait Handle: Sized {
    type Element: Linked;

    fn into_raw(self) -> NonNull<Self::Element>;

    /// # Safety
    /// The pointer came from `into_raw`, and only one handle made from it is in use.
    unsafe fn from_raw(element: NonNull<Self::Element>) -> Self;
}

/// Dropping a queue forgets its elements.
pub(crate) struct Queue<H: Handle>(List<H::Element>, PhantomData<H>);

impl<H: Handle> Default for Queue<H> {
    fn default() -> Self {
        Self(List::default(), PhantomData)
    }
}

impl<H: Handle> Queue<H> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn push_back(&mut self, handle: H) {
        // SAFETY: the handle is unique, so its element is on no list.
        unsafe { self.0.push_back(handle.into_raw()) }
    }

    #[inline(always)]
    pub fn push_front(&mut self, handle: H) {
        // SAFETY: the handle is unique, so its element is on no list.
        unsafe { self.0.push_front(handle.into_raw()) }
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<H> {
        // SAFETY: the queue owned the element.
        self.0.pop_front().map(|element| unsafe { H::from_raw(element) })
    }

    /// Takes out the element of a queue that has exactly one.
    #[inline(always)]
    pub fn pop_only(&mut self) -> Option<H> {
        // SAFETY: the queue owned the element.
        self.0.pop_only().map(|element| unsafe { H::from_raw(element) })
    }

    #[inline(always)]
    pub fn front_is(&self, selected: impl FnOnce(&H) -> bool) -> bool {
        // SAFETY: the queue owns the element, and lends it only by shared reference.
        self.0
            .front()
            .is_some_and(|front| selected(&ManuallyDrop::new(unsafe { H::from_raw(front) })))
    }

    #[inline(always)]
    pub fn pop_front_if(&mut self, selected: impl FnOnce(&H) -> bool) -> Option<H> {
        if self.front_is(selected) { self.pop_front() } else { None }
    }

    /// The first element for which `inspect` gives something, with that.
    #[inline(always)]
    pub fn search<T>(
        &self,
        mut inspect: impl FnMut(&H) -> Option<T>,
    ) -> Option<(NonNull<H::Element>, T)> {
        for element in self.0.iter() {
            // SAFETY: the queue owns the element, and lends it only by shared reference.
            if let Some(found) = inspect(&ManuallyDrop::new(unsafe { H::from_raw(element) })) {
                return Some((element, found));
            }
        }
        None
    }

    pub fn count_if(&self, selected: impl Fn(&H) -> bool) -> usize {
        let mut count = 0;
        self.search(|handle| {
            count += usize::from(selected(handle));
            None::<()>
        });
        count
    }

    /// # Safety
    /// The element is in this queue.
    #[inline(always)]
    pub unsafe fn remove(&mut self, element: NonNull<H::Element>) -> H {
        // SAFETY: the element is in this queue, as this function requires, so the queue owns its
        // only handle.
        unsafe {
            self.0.remove(element);
            H::from_raw(element)
        }
    }

    /// Shows each element to `update`, in order.
    pub fn update(&mut self, mut update: impl FnMut(&mut H)) {
        for mut handle in std::mem::take(self) {
            update(&mut handle);
            self.push_back(handle);
        }
    }

    /// Puts an element in its place in a sorted queue: behind those for which `is_ahead` holds.
    pub fn insert(&mut self, handle: H, is_ahead: impl Fn(&H) -> bool) {
        // SAFETY: the handle is unique, so its element is on no list. The queue owns the others,
        // and lends them only by shared reference.
        unsafe {
            self.0
                .insert(handle.into_raw(), |other| is_ahead(&ManuallyDrop::new(H::from_raw(other))))
        }
    }

    /// Moves the elements that `selected` picks to a new queue.
    pub fn extract(&mut self, mut selected: impl FnMut(&H) -> bool) -> Self {
        // SAFETY: the queue owns the element, and lends it only by shared reference.
        let selected = |element| selected(&ManuallyDrop::new(unsafe { H::from_raw(element) }));
        Self(self.0.extract(selected), PhantomData)
    }
}

/// Takes the selected elements out of a queue. Both parts keep their order.
pub(crate) fn extract<T>(queue: &mut VecDeque<T>, selected: impl Fn(&T) -> bool) -> Vec<T> {
    let (taken, kept): (Vec<_>, Vec<_>) = queue.drain(..).partition(selected);
    *queue = kept.into();
    taken
}

impl<H: Handle> Iterator for Queue<H> {
    type Item = H;

    fn next(&mut self) -> Option<H> {
        self.pop_front()
    }
}
