//! userfaultfd as a source: every way to lose a page, the race with its event, and deadlocks.

use std::ops::Range;
use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ucs::rcache::Source::Userfaultfd;

use crate::rig::*;

pub fn advise(numbers: Range<usize>, advice: i32) {
    let range = pages(numbers);
    // SAFETY: nothing refers to the area.
    assert_eq!(unsafe { libc::madvise(pointer(&range), range.len(), advice) }, 0);
}

pub fn remap(from: Range<usize>, to: Range<usize>, flags: i32) {
    let (from, to) = (pages(from), pages(to));
    let flags =
        flags | if from.start == to.start { 0 } else { libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED };
    // SAFETY: nothing refers to the area.
    let moved = unsafe { libc::mremap(pointer(&from), from.len(), to.len(), flags, pointer(&to)) };
    assert_eq!(moved, pointer(&to), "{}", std::io::Error::last_os_error());
}

/// Ways in which some of the pages 4..8 of the mapping 0..8 get replaced.
const REPLACEMENTS: [(&str, fn()); 10] = [
    ("munmap", || (unmap(0..8), map(0..8)).0),
    ("munmap of a part", || (unmap(6..7), map(6..7)).0),
    ("mmap over it", || assert!(try_map(7..8, PRIVATE | libc::MAP_FIXED, -1))),
    ("MADV_DONTNEED", || advise(4..5, libc::MADV_DONTNEED)),
    ("MADV_FREE", || advise(4..8, libc::MADV_FREE)),
    ("mremap away", || (remap(0..8, 20..28, 0), map(0..8)).0),
    ("mremap away and larger", || (remap(0..8, 20..32, 0), map(0..8)).0),
    ("mremap of the pages alone", || remap(0..8, 20..28, libc::MREMAP_DONTUNMAP)),
    ("mremap smaller", || (remap(0..8, 0..6, 0), map(6..8)).0),
    ("mremap onto it", || (map(20..22), remap(20..22, 5..7, 0)).1),
];

#[test]
fn every_way_to_replace_a_page_ends_its_registration() {
    with_userfaultfd(|| {
        for (name, replace) in REPLACEMENTS {
            let (cache, _) = (cache(&[]), map(0..8));
            assert_eq!(cache.source(), Some(Userfaultfd));
            let bystander = key(&cache, map(40..41));
            let old = key(&cache, pages(4..8));
            assert_eq!(key(&cache, pages(4..8)), old);
            replace();
            let new = key(&cache, pages(4..8));
            assert_ne!(new, old, "{name}");
            assert_eq!([key(&cache, pages(4..8)), key(&cache, pages(40..41))], [new, bystander]);
            assert_eq!(counts(&cache, Userfaultfd), [3, 3, 1], "{name}");
            // The new pages are watched too.
            advise(4..8, libc::MADV_DONTNEED);
            assert_ne!(key(&cache, pages(4..8)), new, "{name}");
            unmap(0..41);
        }
    });
}

#[test]
fn a_heap_that_shrinks_ends_its_registrations() {
    with_userfaultfd(|| {
        let (cache, len) = (cache(&[]), 8 * page());
        // SAFETY: only the main thread's allocations use the break, and that thread is waiting.
        let step = |by: isize| unsafe { libc::sbrk(by) }.addr();
        let start = step(len as isize).next_multiple_of(page());
        let range = start..start + page();
        let old = key(&cache, range.clone());
        assert_eq!(key(&cache, range.clone()), old);
        step(-(len as isize));
        step(len as isize);
        assert_ne!(key(&cache, range), old);
    });
}

#[test]
fn stacks_and_static_arrays_are_kept() {
    static mut ARRAY: [u8; 1 << 20] = [0; 1 << 20];
    with_userfaultfd(|| {
        // The array's first page may be the last of the program's file.
        let (cache, stack, array) = (cache(&[]), [1u8; 20_000], (&raw const ARRAY).addr() + page());
        for range in [addresses(std::hint::black_box(&stack)), array..array + 20_000] {
            assert_eq!(cache.get(range, WRITE).unwrap().source(), Some(Userfaultfd));
        }
    });
}

#[test]
fn watched_memory_behaves_as_before() {
    with_userfaultfd(|| {
        let (cache, range) = (cache(&[]), map(0..8));
        key(&cache, pages(2..4));
        // SAFETY: the pages are mapped, and nothing else refers to them.
        unsafe {
            // Missing pages, touched by the kernel and by the program.
            assert_eq!(libc::getrandom(pointer(&pages(2..3)), 16, 0), 16);
            pointer(&range).write_bytes(1, range.len());
        }
        // This would fail if the mapping had been split.
        remap(0..8, 0..16, 0);
    });
}

#[test]
fn collecting_unpins_what_was_unmapped() {
    with_userfaultfd(|| {
        let cache = cache(&[]);
        key(&cache, map(0..1));
        unmap(0..1);
        while cache.registrar().state().live > 0 {
            cache.collect();
            thread::yield_now();
        }
        assert_eq!(counts(&cache, Userfaultfd), [0, 1, 1]);
    });
}

/// One thread gets the address while the other is still inside `munmap`. Two pairs do so at once, so
/// that the end of one unmap cannot pass for that of another.
#[test]
fn an_address_that_is_reused_before_its_event_is_read_is_not_a_hit() {
    const ROUNDS: usize = 300;
    with_userfaultfd(|| {
        let (cache, barriers) = (&cache(&[]), [Barrier::new(2), Barrier::new(2)]);
        thread::scope(|scope| {
            for (at, barrier) in [0, 100].into_iter().zip(&barriers) {
                scope.spawn(move || {
                    for _ in 0..ROUNDS {
                        barrier.wait();
                        unmap(at..at + 4);
                    }
                });
                scope.spawn(move || {
                    let (mut old, mut stale) = (key(cache, map(at..at + 4)), 0);
                    for _ in 0..ROUNDS {
                        barrier.wait();
                        while !try_map(at..at + 4, PRIVATE, -1) {
                            thread::yield_now();
                        }
                        stale += usize::from(key(cache, pages(at..at + 4)) == old);
                        // The late event may have ended that registration, so make sure of one.
                        old = key(cache, pages(at..at + 4));
                    }
                    assert_eq!(stale, 0);
                });
            }
        });
        assert!(cache.counters().of(Userfaultfd).invalidations > 0);
    });
}

#[test]
fn hearing_of_unmaps_and_hitting_need_no_allocator() {
    with_userfaultfd(|| {
        let (cache, range) = (cache(&[]), map(0..8));
        let first = key(&cache, range.clone());
        let before = HEAP_CALLS.load(SeqCst);
        assert_eq!(key(&cache, range.clone()), first);
        (0..8).for_each(|number| advise(number..number + 1, libc::MADV_DONTNEED));
        unmap(0..8);
        assert_eq!(HEAP_CALLS.load(SeqCst), before);
    });
}

/// The allocator trims its heaps with its own lock held, and they hold the cache's own data.
#[test]
fn threads_that_free_what_they_registered_do_not_deadlock() {
    with_userfaultfd(|| {
        let cache = cache(&[("MAX_REGIONS", "8")]);
        #[cfg(target_env = "gnu")]
        // SAFETY: the calls take no pointer.
        unsafe {
            libc::mallopt(libc::M_TRIM_THRESHOLD, 0);
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for round in 0..100 {
                        let buffer = vec![1u8; 20_000 << (round % 5)];
                        key(&cache, addresses(&buffer));
                    }
                });
            }
        });
        assert!(cache.counters().of(Userfaultfd).invalidations > 0);
    });
}

#[test]
fn a_process_with_very_many_mappings_gets_no_more_from_the_cache() {
    with_userfaultfd(|| {
        let (cache, _) = (cache(&[]), map(0..34_000));
        (0..17_000).for_each(|pair| protect(2 * pair + 1..2 * pair + 2, libc::PROT_NONE));
        assert_eq!(cache.get(pages(0..1), READ).unwrap().source(), None);
    });
}
