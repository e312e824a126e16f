//! The regions of a context, as its workers find them when a peer names one.
//!
//! A worker keeps what it has looked up, so only its first use of a region takes a lock.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ucs::sync::lock;
use ucs::{Result, Status};
use uct::{Access, Payload, Region};

/// A region, with the owner of its memory if it has one. Accesses that are under way share it.
pub(crate) struct LocalRegion {
    pub region: Region,
    is_live: AtomicBool,
    pub owner: Mutex<Option<Box<dyn Any + Send>>>,
}

impl LocalRegion {
    /// The memory of an access, if the region lives and allows it.
    #[inline]
    pub fn locate(&self, address: u64, len: usize, needed: Access) -> Result<*mut u8, Status> {
        let memory = self.region.memory();
        let offset = (address as usize).wrapping_sub(memory.addr());
        if !self.is_live.load(Ordering::Acquire) {
            Err(Status::InvalidAddr)
        } else if offset > memory.len() || len > memory.len() - offset {
            Err(Status::OutOfRange)
        } else if !self.region.access().allows(needed) {
            Err(Status::Rejected)
        } else {
            Ok(memory.cast::<u8>().wrapping_add(offset))
        }
    }
}

#[derive(Default)]
pub(crate) struct Regions(Mutex<HashMap<u64, Weak<LocalRegion>>>);

impl Regions {
    pub fn expose(&self, region: Region, owner: Option<Box<dyn Any + Send>>) -> Arc<LocalRegion> {
        let local = Arc::new(LocalRegion { region, is_live: true.into(), owner: owner.into() });
        lock(&self.0).insert(local.region.id(), Arc::downgrade(&local));
        local
    }

    /// Makes every later access to a region fail.
    pub fn revoke(&self, local: &LocalRegion) {
        local.is_live.store(false, Ordering::SeqCst);
        local.region.revoke();
        // In the child of a fork, the lock may be held by a thread that does not exist there.
        if !local.region.origin().is_inherited() {
            lock(&self.0).remove(&local.region.id());
        }
    }
}

/// The region and the memory of an access, or why it is refused.
pub(crate) type Located = Result<(Arc<LocalRegion>, *mut u8), Status>;

/// The regions that one worker has used.
#[derive(Default)]
pub(crate) struct RegionCache {
    last: (u64, Weak<LocalRegion>),
    others: HashMap<u64, Weak<LocalRegion>>,
    /// The region that a transport is reading a put into, which must outlast that read.
    pub placing: Option<Arc<LocalRegion>>,
}

impl RegionCache {
    /// The region and the memory of an access, if the region lives and allows it.
    #[inline]
    pub fn locate(&mut self, all: &Regions, id: u64, range: (u64, usize), how: Access) -> Located {
        if self.last.0 != id {
            self.last = (id, self.look_up(all, id).ok_or(Status::InvalidAddr)?);
        }
        let local = self.last.1.upgrade().ok_or(Status::InvalidAddr)?;
        local.locate(range.0, range.1, how).map(|memory| (local, memory))
    }

    fn look_up(&mut self, all: &Regions, id: u64) -> Option<Weak<LocalRegion>> {
        if let Some(known) = self.others.get(&id) {
            return Some(known.clone());
        }
        let found = lock(&all.0).get(&id)?.clone();
        self.others.insert(id, found.clone());
        Some(found)
    }

    pub fn trim(&mut self) {
        self.placing = None;
        self.others.retain(|_, local| local.strong_count() > 0);
    }
}

/// Where the fragments of a put go.
pub(crate) struct PutTarget {
    pub local: Arc<LocalRegion>,
    pub address: u64,
    /// The channel that is told if the put fails.
    pub channel: u64,
}

impl PutTarget {
    pub fn write(&mut self, bytes: Payload<'_>) -> Result<(), Status> {
        let target = self.local.locate(self.address, bytes.len(), Access::Write)?;
        // SAFETY: the range lies in a live region that allows writing, and is never a slice.
        unsafe { ucs::cpu::copy(bytes.as_ptr(), target, bytes.len()) };
        self.address += bytes.len() as u64;
        Ok(())
    }
}
