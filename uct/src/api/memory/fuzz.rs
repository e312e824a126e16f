//! Checks any bytes as a remote key: the key admits no access outside its range, and maps nothing
//! but a live region as it is.

use std::os::fd::AsFd;
use std::sync::LazyLock;

use super::{Access, Arena, Region, RemoteKey};

/// A region with a neighbour on each side.
static REGIONS: LazyLock<(Arena, [Region; 3])> = LazyLock::new(|| {
    let arena = Arena::default();
    let regions = [0; 3].map(|_| Region::allocate(&arena, 100, Access::Read).unwrap());
    (arena, regions)
});

pub(crate) fn sample() -> Vec<u8> {
    REGIONS.1[1].key()
}

pub(crate) fn check(bytes: &[u8]) {
    let Ok(mut key) = RemoteKey::from_bytes(bytes) else { return };
    let range = key.range();
    assert!(key.check(range.start, (range.end - range.start) as usize, Access::None).is_ok());
    assert!(key.check(range.end, 1, Access::None).is_err());
    assert!(key.check(range.start.wrapping_sub(1), 1, Access::None).is_err());
    let adapters = key.rkeys();
    assert_eq!((0..=u8::MAX).all(|device| adapters.on(device).is_none()), adapters.is_empty());

    let (arena, regions) = &*REGIONS;
    let describe = |key: &RemoteKey| (key.id(), key.range(), key.access(), key.place_in_arena().0);
    let is_genuine = |region: &Region| {
        describe(&RemoteKey::from_bytes(&region.key()).unwrap()) == describe(&key)
    };
    let is_genuine = regions.iter().any(is_genuine);
    assert_eq!(key.map(arena.file().unwrap().as_fd()).is_ok(), is_genuine);
}
