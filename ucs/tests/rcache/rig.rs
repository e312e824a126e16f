//! An adapter that only counts, memory at addresses that nothing else takes, and a test's process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use ucs::config::{Config, Group};
use ucs::rcache::{Access, Cache, Registrar, Settings, Source};
use ucs::{Error, Result, Status};

use crate::sandbox::{Finished, in_child};

pub const READ: Access = Access::REMOTE_READ;
pub const WRITE: Access = Access::LOCAL_WRITE;
pub const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
pub const SHARED: i32 = libc::MAP_SHARED | libc::MAP_ANONYMOUS;

/// Far from where the kernel puts mappings, so that a freed address stays free.
const BASE: usize = 0x20_0000_0000;
const NOBODY: u32 = 65534;
const TIME_LIMIT_SECONDS: u32 = 120;

/// How often any thread has allocated or freed.
pub static HEAP_CALLS: AtomicUsize = AtomicUsize::new(0);

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.fetch_add(1, SeqCst);
        // SAFETY: the layout's size is not zero, as `GlobalAlloc` requires of the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_CALLS.fetch_add(1, SeqCst);
        // SAFETY: the caller got `memory` with this layout from this allocator, so from `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Runs `body` in a process of its own, as an ordinary user.
pub fn alone(body: impl FnOnce()) -> Option<Finished> {
    alone_as(true, body)
}

fn alone_as(is_ordinary: bool, body: impl FnOnce()) -> Option<Finished> {
    in_child(
        |_, _| {},
        || {
            // SAFETY: the calls take no pointer.
            unsafe {
                libc::alarm(TIME_LIMIT_SECONDS);
                // In a user namespace root may be the only user, and has no rights over the host.
                if is_ordinary && libc::geteuid() == 0 && libc::setuid(NOBODY) != 0 {
                    assert_eq!(*libc::__errno_location(), libc::EINVAL);
                }
            }
            body();
        },
    )
}

/// The same, if the machine has userfaultfd. The library is not asked, so that its faults cannot hide.
pub fn with_userfaultfd(body: impl FnOnce()) {
    with_userfaultfd_as(true, body);
}

/// The same, as an ordinary user or else as the one who runs the tests.
pub fn with_userfaultfd_as(is_ordinary: bool, body: impl FnOnce()) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split('.').map_while(|part| part.parse().ok()).collect();
    let needed = if cfg!(target_arch = "x86_64") { [5, 15] } else { [6, 10] };
    // SAFETY: the calls take no pointer, and the descriptor is new.
    let opens = unsafe { libc::close(libc::syscall(libc::SYS_userfaultfd, 1) as i32) == 0 };
    if opens && version[..] >= needed[..] {
        alone_as(is_ordinary, body);
    } else {
        assert!(std::env::var_os("CI").is_none(), "this machine has no userfaultfd");
        eprintln!("the test does not apply: this machine has no userfaultfd");
    }
}

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct State {
    /// Every request so far.
    pub requests: Vec<(Range<usize>, Access)>,
    pub live: usize,
    pub live_bytes: usize,
    pub key_limit: Option<usize>,
    pub byte_limit: Option<usize>,
    /// Runs once, after the pages of the next request are pinned.
    pub meanwhile: Option<Hook>,
}

#[derive(Clone, Default)]
pub struct Adapter(Arc<Mutex<State>>);

/// A registration, with the number of its request.
pub struct Key {
    pub number: usize,
    len: usize,
    adapter: Adapter,
}

impl Adapter {
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn cache(&self, settings: &[(&str, &str)]) -> Cache<Self> {
        let mut config = Config::defaults(&[Settings::TABLE]);
        for (name, value) in settings {
            config.set(&format!("RCACHE_{name}"), value).unwrap();
        }
        Cache::new("fake0", self.clone(), &config.get().unwrap())
    }
}

impl Registrar for Adapter {
    type Registration = Key;

    fn register(&self, range: Range<usize>, access: Access) -> Result<Key> {
        let mut state = self.state();
        state.requests.push((range.clone(), access));
        if !is_accessible(&range, access.contains(WRITE)) {
            return Err(Status::InvalidAddr.into());
        }
        if state.key_limit == Some(state.live)
            || state.byte_limit.is_some_and(|limit| state.live_bytes + range.len() > limit)
        {
            return Err(Error::new(Status::NoMemory, "the adapter is full"));
        }
        state.live += 1;
        state.live_bytes += range.len();
        let (number, meanwhile) = (state.requests.len(), state.meanwhile.take());
        drop(state);
        if let Some(hook) = meanwhile {
            hook();
        }
        Ok(Key { number, len: range.len(), adapter: self.clone() })
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        let mut state = self.adapter.state();
        state.live -= 1;
        state.live_bytes -= self.len;
    }
}

/// Whether pinning would work: every page is mapped, and writable if that is asked.
fn is_accessible(range: &Range<usize>, for_writing: bool) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let reached = maps.lines().fold(range.start, |reached, line| {
        let fields: Vec<_> = line.splitn(3, ['-', ' ']).collect();
        let [start, end] = [0, 1].map(|at| usize::from_str_radix(fields[at], 16).unwrap());
        let allows = fields[2].starts_with(if for_writing { "rw" } else { "r" });
        if allows && (start..end).contains(&reached) { end } else { reached }
    });
    reached >= range.end
}

pub fn cache(settings: &[(&str, &str)]) -> Cache<Adapter> {
    Adapter::default().cache(settings)
}

/// A cache that needs nothing of the kernel, for tests that unmap nothing or report it.
pub fn reported_cache(settings: &[(&str, &str)]) -> Cache<Adapter> {
    ucs::rcache::expect_reports(true);
    cache(&[&[("SOURCES", "external")], settings].concat())
}

/// The number of the registration that a read of `range` gets.
#[track_caller]
pub fn key(cache: &Cache<Adapter>, range: Range<usize>) -> usize {
    cache.get(range, READ).unwrap().number
}

/// Hits, misses and invalidations.
pub fn counts(cache: &Cache<Adapter>, source: Source) -> [u64; 3] {
    let counters = cache.counters().of(source);
    [counters.hits, counters.misses, counters.invalidations]
}

pub fn page() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The addresses of these pages of the tests' own area.
pub fn pages(numbers: Range<usize>) -> Range<usize> {
    BASE + numbers.start * page()..BASE + numbers.end * page()
}

pub fn pointer(range: &Range<usize>) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(range.start)
}

/// Maps pages of the area. Without `MAP_FIXED`, it fails if any is mapped.
pub fn try_map(numbers: Range<usize>, flags: i32, file: i32) -> bool {
    let (range, rights) = (pages(numbers), libc::PROT_READ | libc::PROT_WRITE);
    let flags =
        if flags & libc::MAP_FIXED == 0 { flags | libc::MAP_FIXED_NOREPLACE } else { flags };
    // SAFETY: nothing refers to the area.
    unsafe { libc::mmap(pointer(&range), range.len(), rights, flags, file, 0) == pointer(&range) }
}

#[track_caller]
pub fn map(numbers: Range<usize>) -> Range<usize> {
    assert!(try_map(numbers.clone(), PRIVATE, -1));
    pages(numbers)
}

pub fn unmap(numbers: Range<usize>) {
    let range = pages(numbers);
    // SAFETY: nothing refers to the area.
    assert_eq!(unsafe { libc::munmap(pointer(&range), range.len()) }, 0);
}

pub fn protect(numbers: Range<usize>, rights: i32) {
    let range = pages(numbers);
    // SAFETY: nothing refers to the area.
    assert_eq!(unsafe { libc::mprotect(pointer(&range), range.len(), rights) }, 0);
}

pub fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}
