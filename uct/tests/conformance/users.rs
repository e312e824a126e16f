//! Across users, a peer gets nothing that would let it go beyond its keys.

use uct::{Access, Endpoint, RemoteKey};

use crate::rig::Rig;

const NOBODY: u32 = 65534;

/// Gives the far side another user and a new context. Returns false if this process may not.
fn change_far_user(rig: &mut Rig, keeps_capabilities: bool) -> bool {
    let has_changed = rig.far(u64::from(keeps_capabilities), |far, keeps_capabilities| {
        let bits = if keeps_capabilities == 0 { 0 } else { libc::SECBIT_NO_SETUID_FIXUP };
        // SAFETY: the calls take no pointer.
        let has_changed = unsafe {
            libc::prctl(libc::PR_SET_SECUREBITS, bits as libc::c_ulong) == 0
                && libc::setgid(NOBODY) == 0
                && libc::setuid(NOBODY) == 0
        };
        far.reopen(&[]);
        u64::from(has_changed)
    });
    if has_changed == 0 {
        assert!(std::env::var_os("CI").is_none() || !nix::unistd::geteuid().is_root());
        eprintln!("the test does not apply: only root can start a process of another user");
    }
    has_changed != 0
}

/// How many mappings this process has of a file that holds regions.
fn region_files() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("rucx-memory")).count()
}

pub fn a_peer_of_another_user_maps_nothing(rig: &mut Rig) {
    if !change_far_user(rig, false) {
        return;
    }
    let region = rig.near.context.allocate(4096, Access::Read).unwrap();
    assert_eq!(region_files(), 1);
    rig.connect();
    rig.exchange();
    rig.far(region.key(), |far, key| {
        let mut key = RemoteKey::from_bytes(&key).unwrap();
        far.lane().attach(&mut key).unwrap();
        assert_eq!((key.is_mapped(), region_files()), (false, 0));
    });
}

pub fn a_peer_of_another_user_gets_no_lane_whatever_its_privileges(rig: &mut Rig) {
    if change_far_user(rig, true) {
        let address = rig.far_address();
        rig.near.worker.connect(&address).unwrap();
        assert!(rig.near.ending().is_err());
        assert!(rig.near.inbox.connections.is_empty());
    }
}
