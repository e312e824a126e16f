//! Reports and ownership as sources, and memory that has no source.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::memfd::{MFdFlags, memfd_create};
use ucs::rcache::{Owned, Source, expect_reports, report_unmap};

use crate::rig::*;

#[test]
fn reports_are_a_source_only_while_they_are_promised() {
    alone(|| {
        let (cache, range) = (cache(&[("SOURCES", "external")]), map(0..2));
        assert_eq!(cache.source(), None);
        assert_ne!(key(&cache, range.clone()), key(&cache, range.clone()));
        expect_reports(true);
        assert_eq!(cache.source(), Some(Source::External));
        assert_eq!(key(&cache, range.clone()), key(&cache, range.clone()));
        expect_reports(false);
        assert_eq!((cache.source(), cache.get(range, READ).unwrap().source()), (None, None));
        assert_eq!((counts(&cache, Source::External), cache.counters().uncached), ([1, 1, 1], 3));
    });
}

#[test]
fn a_report_ends_exactly_the_regions_on_its_pages_in_every_cache() {
    alone(|| {
        let (caches, _) = ([reported_cache(&[]), reported_cache(&[])], map(0..6));
        let keys =
            || caches.each_ref().map(|cache| [0, 2, 4].map(|at| key(cache, pages(at..at + 2))));
        assert_eq!(keys(), [[1, 2, 3]; 2]);
        report_unmap(pages(2..4).start, 0);
        report_unmap(usize::MAX - 5, 100);
        assert_eq!(keys(), [[1, 2, 3]; 2]);
        report_unmap(pages(3..4).start, 1);
        assert_eq!(keys(), [[1, 4, 3]; 2]);
    });
}

#[test]
fn a_flood_of_reports_loses_none_and_allocates_nothing() {
    alone(|| {
        let (cache, range) = (reported_cache(&[]), map(0..1));
        let first = key(&cache, range.clone());
        let before = HEAP_CALLS.load(SeqCst);
        report_unmap(range.start, range.len());
        (0..100_000).for_each(|_| report_unmap(range.end, 1));
        assert_eq!(HEAP_CALLS.load(SeqCst), before);
        assert_ne!(key(&cache, range), first);
    });
}

#[test]
fn reports_from_many_threads_are_each_seen_at_once() {
    alone(|| {
        let (cache, _) = (&reported_cache(&[]), map(0..4));
        std::thread::scope(|scope| {
            for range in (0..4).map(|number| pages(number..number + 1)) {
                scope.spawn(move || {
                    for round in 0..200 {
                        let old = key(cache, range.clone());
                        report_unmap(range.start, range.len());
                        (0..round * 10).for_each(|_| report_unmap(pages(9..10).start, 1));
                        assert_ne!(key(cache, range.clone()), old);
                    }
                });
            }
        });
    });
}

#[test]
fn a_report_during_a_registration_keeps_it_out_of_the_cache() {
    alone(|| {
        let (cache, _) = (reported_cache(&[]), map(0..6));
        key(&cache, pages(0..4));
        cache.registrar().state().meanwhile = Some(Box::new(|| report_unmap(pages(0..1).start, 1)));
        let widened = cache.get(pages(2..6), READ).unwrap();
        assert_eq!((widened.range(), widened.source()), (pages(0..6), None));
        assert_ne!(key(&cache, pages(0..1)), widened.number);
    });
}

#[test]
fn owned_memory_of_any_kind_is_kept_until_its_owner_lets_go() {
    alone(|| {
        assert!(try_map(0..5, SHARED, -1));
        let (owned, cache) = (Owned::new(pages(0..4)), cache(&[]));
        assert_eq!(key(&cache, pages(0..4)), key(&cache, pages(1..2)));
        assert_eq!(cache.get(pages(3..5), READ).unwrap().source(), None);
        drop(owned);
        assert_eq!(cache.registrar().state().live, 0, "the pages are unpinned at once");
        assert_eq!(cache.get(pages(0..4), READ).unwrap().source(), None);
        assert_eq!(counts(&cache, Source::Owned), [1, 1, 1]);
    });
}

/// Another process can take the pages of these away, and no source would hear of it.
#[test]
fn files_and_shared_memory_are_not_kept() {
    alone(|| {
        expect_reports(true);
        let (cache, file) = (cache(&[]), memfd_create(c"file", MFdFlags::empty()).unwrap());
        nix::unistd::ftruncate(&file, 2 * page() as i64).unwrap();
        let file = file.as_raw_fd();
        map(0..1);
        for (flags, file) in [(SHARED, -1), (libc::MAP_SHARED, file), (libc::MAP_PRIVATE, file)] {
            assert!(try_map(1..3, flags | libc::MAP_FIXED, file));
            for range in [pages(1..3), pages(0..2)] {
                assert_eq!(cache.get(range.clone(), READ).unwrap().range(), range);
            }
        }
        assert_eq!((cache.counters().uncached, cache.registrar().state().live), (6, 0));
    });
}

#[test]
fn a_mapping_without_a_source_is_remembered_whole_until_it_goes() {
    alone(|| {
        let (cache, _) = (reported_cache(&[]), map(0..2));
        let is_uncovered = |numbers| cache.is_uncovered(pages(numbers), READ);
        assert!(try_map(2..6, SHARED, -1) && !is_uncovered(2..3));
        key(&cache, pages(2..3));
        assert_eq!([0..2, 1..3, 5..6, 6..7].map(is_uncovered), [false, true, true, false]);
        report_unmap(pages(2..6).start, pages(2..6).len());
        assert!(!is_uncovered(2..3));
    });
}

#[test]
fn a_mapping_that_goes_unheard_is_not_remembered_for_long() {
    alone(|| {
        let cache = reported_cache(&[]);
        let is_uncovered = |numbers| cache.is_uncovered(pages(numbers), READ);
        for is_registered_again in [false, true] {
            assert!(try_map(0..4, SHARED | libc::MAP_FIXED, -1));
            key(&cache, pages(0..1));
            assert!(try_map(0..4, PRIVATE | libc::MAP_FIXED, -1));
            if is_registered_again {
                key(&cache, pages(0..1));
            }
            let answers = (0..1000).filter(|_| is_uncovered(2..4)).count();
            assert_eq!(answers, if is_registered_again { 0 } else { 256 });
        }
    });
}

#[test]
fn only_the_latest_mappings_without_a_source_are_remembered() {
    alone(|| {
        let cache = reported_cache(&[]);
        for number in 0..40 {
            assert!(try_map(number..number + 1, SHARED, -1));
            key(&cache, pages(number..number + 1));
        }
        assert!((0..40).filter(|&at| cache.is_uncovered(pages(at..at + 1), READ)).eq(8..40));
    });
}

#[test]
fn only_a_user_who_insists_is_warned_of_a_missing_source() {
    let Some(finished) = alone(|| {
        for enable in ["try", "y", "n"] {
            cache(&[("ENABLE", enable), ("SOURCES", "owned")]);
        }
    }) else {
        return;
    };
    assert_eq!(finished.stderr.lines().count(), 1, "{}", finished.stderr);
    assert!(finished.stderr.contains("fake0 registers the application's memory for each use"));
}
