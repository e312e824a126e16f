//! What the cache does to its host process: threads, descriptors and forks.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use ucs::rcache::{Owned, Source, expect_reports, report_unmap};

use crate::rig::*;

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

fn userfaultfds() -> Vec<i32> {
    let is_one = |fd: &i32| {
        let target = fs::read_link(format!("/proc/self/fd/{fd}"));
        target.is_ok_and(|target| target.to_string_lossy().contains("userfaultfd"))
    };
    (0..256).filter(is_one).collect()
}

#[test]
fn nothing_starts_until_a_cache_needs_it_and_then_only_once() {
    with_userfaultfd(|| {
        let before = threads();
        expect_reports(true);
        report_unmap(0, 1);
        drop(Owned::new(map(0..1)));
        for off in [("ENABLE", "n"), ("MAX_REGIONS", "0"), ("MAX_SIZE", "0"), ("SOURCES", "")] {
            let cache = cache(&[off]);
            assert_eq!(
                (cache.source(), cache.get(pages(0..1), READ).unwrap().source()),
                (None, None)
            );
        }
        assert_eq!((threads(), userfaultfds().len()), (before, 0));
        (0..3).for_each(|_| _ = key(&cache(&[]), pages(0..1)));
        assert_eq!((threads(), userfaultfds().len()), (before + 1, 1));
        // This is still watched, and must not wait for a cache.
        unmap(0..1);
    });
}

#[test]
fn without_userfaultfd_the_next_source_serves() {
    alone(|| {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 0, hard).unwrap();
        let cache = cache(&[]);
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
        assert_eq!((cache.source(), cache.get(map(0..1), READ).unwrap().source()), (None, None));
        expect_reports(true);
        assert_eq!(cache.get(pages(0..1), READ).unwrap().source(), Some(Source::External));
    });
}

#[test]
fn an_application_that_closes_the_descriptor_gets_nothing_stale() {
    with_userfaultfd(|| {
        let cache = cache(&[]);
        let old = key(&cache, map(0..1));
        // SAFETY: this breaks the library's ownership on purpose, as a careless program would.
        assert_eq!(unsafe { libc::close(userfaultfds()[0]) }, 0);
        unmap(0..1);
        assert_ne!(key(&cache, map(0..1)), old);
        while cache.source().is_some() {
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_child_starts_afresh_and_leaves_its_parents_registrations_alone() {
    with_userfaultfd(|| {
        let (inherited, owned) = (cache(&[]), Owned::new(map(10..11)));
        let (adapter, lease) =
            (inherited.registrar().clone(), inherited.get(map(0..1), READ).unwrap());
        // SAFETY: the other threads hold no lock, and the child ends without returning.
        let ForkResult::Parent { child } = (unsafe { fork() }).unwrap() else {
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                assert!(userfaultfds().is_empty());
                let refusal = inherited.get(pages(0..1), READ).unwrap_err();
                assert!(refusal.to_string().contains("forked"), "{refusal}");
                drop((inherited, owned, lease));
                assert_eq!(adapter.state().live, 1);

                let own = cache(&[]);
                assert_eq!(key(&own, pages(0..1)), key(&own, pages(0..1)));
                unmap(0..1);
                key(&own, map(0..1));
                assert_eq!(counts(&own, Source::Userfaultfd), [1, 2, 1]);
            }));
            // SAFETY: the process ends here.
            unsafe { libc::_exit(outcome.is_err().into()) }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        let new = key(&inherited, pages(0..1));
        assert_ne!(new, lease.number, "the parent's pages may have gone to the child");
        assert_eq!(key(&inherited, pages(0..1)), new);
    });
}
