//! An address that gets new pages sends and receives through those, and never through the old ones,
//! which the adapter still has pinned.

use std::ffi::c_void;

use rucx_tests::{Rank, check, expect, jobs, pattern};
use ucp::{Access, EXACT, Endpoint, Worker};
use ucs::rcache::{self, Source};

use crate::support::become_ordinary;

/// Far from where the kernel puts mappings, so that it stays free.
const ADDRESS: *mut c_void = std::ptr::with_exposed_provenance_mut(0x20_0000_0000);
const LEN: usize = 64 << 10;
/// The kernel's default.
const USUAL_LIMIT: u64 = 8 << 20;

/// Maps the buffer as soon as its address is free.
fn map() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the call replaces nothing.
    while unsafe { libc::mmap(ADDRESS, LEN, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) }
        != ADDRESS
    {
        std::thread::yield_now();
    }
}

fn unmap() {
    // SAFETY: no operation uses the buffer.
    assert_eq!(unsafe { libc::munmap(ADDRESS, LEN) }, 0);
}

/// Moves a message from the buffer of rank 0 to that of rank 1.
fn transfer(rank: &Rank, worker: &Worker, endpoint: &Endpoint, tag: u64) {
    // SAFETY: the buffer is mapped, and only this thread uses it until the function returns.
    let buffer = unsafe { std::slice::from_raw_parts_mut(ADDRESS.cast::<u8>(), LEN) };
    if rank.index == 0 {
        buffer.copy_from_slice(&pattern(tag, LEN));
        endpoint.send(tag, &*buffer).wait().unwrap();
    } else {
        worker.recv(tag, EXACT, &mut *buffer).wait().unwrap();
        check(tag, buffer);
    }
}

/// Hits and invalidations.
fn counts(source: Source) -> [u64; 2] {
    let counters = rcache::counters().of(source);
    [counters.hits, counters.invalidations]
}

/// Has `replace` give the buffer new pages and then transfer, each time after the old ones had a hit.
fn survives(rank: &Rank, source: Source, rounds: u64, replace: impl Fn(&dyn Fn())) {
    become_ordinary(USUAL_LIMIT);
    let (worker, endpoint) = rank.pair();
    let transfer = |tag| transfer(rank, &worker, &endpoint, tag);
    map();
    for round in 0..rounds {
        transfer(3 * round);
        let [hits, _] = counts(source);
        transfer(3 * round + 1);
        let [more_hits, invalidations] = counts(source);
        assert!(more_hits > hits, "{}", rcache::counters());
        replace(&|| transfer(3 * round + 2));
        assert!(counts(source)[1] > invalidations, "{}", rcache::counters());
    }
    rank.progress_barrier(&worker);
}

jobs! {
    fn the_kernel_tells_of_a_remap(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        survives(rank, Source::Userfaultfd, 2, |transfer| {
            unmap();
            map();
            transfer();
        });
    }

    fn the_kernel_tells_of_discarded_pages(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        survives(rank, Source::Userfaultfd, 2, |transfer| {
            // SAFETY: no operation uses the buffer.
            assert_eq!(unsafe { libc::madvise(ADDRESS, LEN, libc::MADV_DONTNEED) }, 0);
            transfer();
        });
    }

    fn a_segment_that_is_attached_over_the_buffer_is_noticed(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        survives(rank, Source::Userfaultfd, 2, |transfer| {
            // SAFETY: no operation uses the buffer, and the segment is as long.
            unsafe {
                let segment = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
                assert_eq!(libc::shmat(segment, ADDRESS, libc::SHM_REMAP), ADDRESS);
                libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
            }
            transfer();
            unmap();
            map();
        });
    }

    fn the_kernel_tells_of_a_remap_by_another_thread(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        survives(rank, Source::Userfaultfd, 2, |transfer| {
            std::thread::spawn(|| (unmap(), map())).join().unwrap();
            transfer();
        });
    }

    fn an_address_is_reused_while_another_thread_is_still_unmapping_it(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        survives(rank, Source::Userfaultfd, 10, |transfer| {
            let unmapping = std::thread::spawn(unmap);
            map();
            transfer();
            unmapping.join().unwrap();
        });
    }

    fn the_application_tells_of_a_remap(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy", RCACHE_SOURCES = "external") on [rc_verbs] {
        rcache::expect_reports(true);
        survives(rank, Source::External, 2, |transfer| {
            let remap = || (rcache::report_unmap(ADDRESS.addr(), LEN), unmap(), map());
            std::thread::spawn(remap).join().unwrap();
            transfer();
        });
    }

    fn without_a_source_nothing_is_kept(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy", RCACHE_SOURCES = "owned") on [rc_verbs] {
        become_ordinary(USUAL_LIMIT);
        let (worker, endpoint) = rank.pair();
        for tag in 0..3 {
            map();
            transfer(rank, &worker, &endpoint, tag);
            unmap();
        }
        assert!(rcache::counters().uncached >= 3 && rcache::counters().regions == 0);
        rank.progress_barrier(&worker);
    }

    fn the_librarys_own_memory_is_kept_until_it_is_freed(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        become_ordinary(USUAL_LIMIT);
        let context = rank.context();
        let worker = context.worker().unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        let mut addresses = Vec::new();
        for round in 0..3 {
            if rank.index == 1 {
                (0..2).for_each(|step| expect(&worker, 2 * round + step, LEN));
                continue;
            }
            let memory = context.allocate(LEN, Access::ReadWrite).unwrap();
            let [hits, invalidations] = counts(Source::Owned);
            for tag in [2 * round, 2 * round + 1] {
                memory.write(0, &pattern(tag, LEN)).unwrap();
                endpoint.send(tag, &memory.window(..).unwrap()).wait().unwrap();
            }
            assert!(counts(Source::Owned)[0] > hits, "{}", rcache::counters());
            addresses.push(memory.address());
            drop(memory);
            assert!(counts(Source::Owned)[1] > invalidations, "{}", rcache::counters());
        }
        assert!(rank.index == 1 || addresses.windows(2).any(|pair| pair[0] == pair[1]));
        rank.progress_barrier(&worker);
    }

    fn a_constant_is_sent_from_read_only_pages(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        static CONSTANT: [u8; LEN] = [7; LEN];
        let (worker, endpoint) = rank.pair();
        if rank.index == 0 {
            endpoint.send(1, &CONSTANT[..]).wait().unwrap();
            assert!(rcache::counters().uncached > 0, "it was copied: {}", rcache::counters());
        } else {
            let mut buffer = vec![0; LEN];
            worker.recv(1, EXACT, &mut buffer).wait().unwrap();
            assert!(buffer == CONSTANT);
        }
        rank.progress_barrier(&worker);
    }
}
