//! Across users, a peer gets nothing that would let it go beyond its keys.

use uct::{Access, Endpoint, RemoteKey};

use crate::rig::{Rig, Transport};

const NOBODY: u32 = 65534;

/// How many mappings this process has of a file that holds regions.
fn region_files() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("rucx-memory")).count()
}

pub fn a_peer_of_another_user_maps_nothing(rig: &mut Rig) {
    // SAFETY: the call takes no pointer.
    let is_root = unsafe { libc::geteuid() } == 0;
    if !matches!(rig.near.transport, Transport::Shm | Transport::Cma) || !is_root {
        return;
    }
    let region = rig.near.context.allocate(4096, Access::Read).unwrap();
    assert_eq!(region_files(), 1);
    rig.far((), |far, ()| {
        // SAFETY: the calls take no pointer.
        assert_eq!(unsafe { [libc::setgid(NOBODY), libc::setuid(NOBODY)] }, [0, 0]);
        far.reopen(&[]);
    });
    if rig.near.transport == Transport::Cma {
        let address = rig.far_address();
        rig.near.worker.connect(&address).unwrap();
        assert!(rig.near.ending().is_err());
        return assert!(rig.near.inbox.connections.is_empty());
    }
    rig.connect();
    rig.exchange();
    rig.far(region.key(), |far, key| {
        let mut key = RemoteKey::from_bytes(&key).unwrap();
        far.lane().attach(&mut key).unwrap();
        assert_eq!((key.is_mapped(), region_files()), (false, 0));
    });
}
