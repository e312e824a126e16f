//! The calls that replace pages and send userfaultfd no event.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use ucs::rcache::Source::Userfaultfd;

use crate::kernel::{advise, remap};
use crate::rig::*;

const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

fn attach(numbers: Range<usize>) {
    let range = pages(numbers);
    // SAFETY: nothing refers to the area.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, range.len(), 0o600);
        assert_eq!(libc::shmat(segment, pointer(&range), libc::SHM_REMAP), pointer(&range));
        libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
    }
}

fn attach_and_detach(numbers: Range<usize>) {
    attach(numbers.clone());
    // SAFETY: nothing refers to the area.
    assert_eq!(unsafe { libc::shmdt(pointer(&pages(numbers))) }, 0);
}

fn guard_for_a_moment(numbers: Range<usize>) {
    advise(numbers.clone(), MADV_GUARD_INSTALL);
    advise(numbers, MADV_GUARD_REMOVE);
}

fn touch(numbers: Range<usize>) {
    let range = pages(numbers);
    // SAFETY: the pages are mapped, and nothing else refers to them.
    unsafe { pointer(&range).cast::<u8>().write_bytes(1, range.len()) };
}

fn has_guards() -> bool {
    // SAFETY: the range is empty.
    let has_guards = unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_GUARD_INSTALL) } == 0;
    if !has_guards {
        eprintln!("the test does not apply: this kernel has no guard regions");
    }
    has_guards
}

/// Registers the pages `buffer`, at the end of a mapping of their own, and checks that `replace` ends that
/// registration. A pipe holds on to their last eight frames, as an adapter would.
fn is_noticed(name: &str, buffer: Range<usize>, replace: impl FnOnce(&dyn Fn(Range<usize>))) {
    let (cache, _) = (cache(&[]), map(0..buffer.end));
    touch(0..buffer.end);
    let (held, (_reader, writer)) = (pages(buffer.end - 8..buffer.end), std::io::pipe().unwrap());
    let entry = libc::iovec { iov_base: pointer(&held), iov_len: held.len() };
    // SAFETY: the entry describes mapped pages.
    assert_eq!(unsafe { libc::vmsplice(writer.as_raw_fd(), &entry, 1, 0) }, held.len() as isize);

    let old = key(&cache, pages(buffer.clone()));
    assert_eq!(key(&cache, pages(buffer.clone())), old, "{name}");
    replace(&|numbers| _ = key(&cache, pages(numbers)));
    assert_ne!(key(&cache, pages(buffer.clone())), old, "{name}");
    assert_eq!(counts(&cache, Userfaultfd)[2], 1, "{name}");
    unmap(0..buffer.end + 40);
}

#[test]
fn a_segment_that_is_attached_over_a_page_ends_its_registration() {
    with_userfaultfd(|| {
        is_noticed("over all", 4..8, |_| (attach(0..8), touch(0..8)).0);
        is_noticed("over a part", 4..8, |_| (attach(5..6), touch(5..6)).0);
        is_noticed("and mapped anew", 4..8, |_| {
            (attach_and_detach(6..8), map(6..8), touch(6..8)).0
        });
        is_noticed("and watched anew", 4..8, |register| {
            attach_and_detach(0..8);
            map(0..8);
            touch(0..8);
            register(0..1);
        });
        is_noticed("and replaced by watched memory", 4..8, |_| {
            map(20..22);
            touch(20..22);
            key(&cache(&[]), pages(20..22));
            attach_and_detach(6..8);
            remap(20..22, 6..8, 0);
        });
    });
}

#[test]
fn a_buffer_across_several_mappings_is_kept() {
    with_userfaultfd(|| {
        let (cache, range) = (cache(&[]), map(0..11));
        protect(3..4, libc::PROT_READ);
        let old = key(&cache, range.clone());
        assert_eq!(key(&cache, range.clone()), old);
        attach(9..10);
        assert_ne!(key(&cache, range), old);
    });
}

#[test]
fn a_guard_ends_the_registration_of_its_pages() {
    with_userfaultfd(|| {
        if has_guards() {
            is_noticed("installed", 4..8, |_| advise(5..6, MADV_GUARD_INSTALL));
            is_noticed("and removed", 4..8, |_| guard_for_a_moment(4..8));
            is_noticed("in a long buffer", 1..1500, |_| guard_for_a_moment(1499..1500));
        }
    });
}

#[test]
fn frame_numbers_show_new_pages_that_have_been_touched() {
    with_userfaultfd_as(false, || {
        let (mut entry, pagemap) = ([0; 8], std::fs::File::open("/proc/self/pagemap").unwrap());
        let offset = entry.as_ptr().addr() / page() * entry.len();
        pagemap.read_exact_at(&mut entry, offset as u64).unwrap();
        if u64::from_ne_bytes(entry) << 9 == 0 {
            eprintln!("the test does not apply: this process may not read frame numbers");
        } else if has_guards() {
            is_noticed("a guard", 1..1500, |_| (guard_for_a_moment(1498..1499), touch(0..1500)).0);
            is_noticed("growth over a segment", 4..8, |_| {
                attach_and_detach(6..8);
                remap(0..6, 0..8, 0);
                touch(6..8);
            });
        }
    });
}
