//! The topology of an imaginary two-socket machine, from sysfs and from hwloc, and of this one.

mod sandbox;

use std::os::unix::fs::symlink;
use std::{fs, thread};

use sandbox::Scratch;
use ucs::Status;
use ucs::topology::{self, CpuSet, Topology};

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// Two packages, each a node with two L3 caches, each of those with two cores of two threads.
fn two_sockets() -> Scratch {
    let sys = Scratch::new();
    let group = |cpu: usize, size: usize| format!("{}-{}\n", cpu / size * size, cpu | (size - 1));
    sys.write("devices/system/cpu/online", "0-15\n");
    for cpu in 0..16 {
        let write = |name: &str, text: &str| {
            sys.write(&format!("devices/system/cpu/cpu{cpu}/{name}"), text)
        };
        write("topology/thread_siblings_list", &group(cpu, 2));
        write("topology/core_siblings_list", &group(cpu, 8));
        let caches = [
            ("1", "Data", "32K", 2),
            ("1", "Instruction", "64K", 2),
            ("2", "Unified", "1024K", 2),
            ("3", "Unified", "32768K", 4),
        ];
        for (index, (level, kind, size, sharers)) in caches.into_iter().enumerate() {
            let shared = &*group(cpu, sharers);
            for (name, text) in
                [("level", level), ("type", kind), ("size", size), ("shared_cpu_list", shared)]
            {
                write(&format!("cache/index{index}/{name}"), text);
            }
        }
    }
    for (node, distances) in ["10 20\n", "20 10\n"].into_iter().enumerate() {
        sys.write(&format!("devices/system/node/node{node}/cpulist"), group(node * 8, 8));
        sys.write(&format!("devices/system/node/node{node}/distance"), distances);
    }
    sys
}

#[test]
fn cpu_lists_use_the_kernels_syntax() {
    assert_eq!(cpus("0-3,8\n").iter().collect::<Vec<_>>(), [0, 1, 2, 3, 8]);
    assert_eq!(cpus("9, 2,0-1,2000,8").to_string(), "0-2,8-9,2000");
    assert!(cpus("").is_empty());
    for list in ["3-1", "-1", "1-", "one", "0-99999999999"] {
        assert_eq!(list.parse::<CpuSet>().unwrap_err().status(), Status::InvalidParam, "{list}");
    }
}

#[test]
fn sysfs_describes_a_two_socket_machine() {
    let expected = "\
CPUs: 0-15
Cores: 8
Package 0: CPUs 0-7
Package 1: CPUs 8-15
NUMA node 0: CPUs 0-7; distances 10 20
NUMA node 1: CPUs 8-15; distances 20 10
L1 cache: 8 x 32K, one a core
L2 cache: 8 x 1M, one a core
L3 cache: 4 x 32M, for CPUs [0-3] [4-7] [8-11] [12-15]";
    assert_eq!(Topology::from_sysfs(&two_sockets().0).to_string(), expected);
}

#[cfg(feature = "hwloc")]
#[test]
fn hwloc_and_sysfs_agree_on_a_two_socket_machine() {
    let description =
        "pack:2 [numa] l3:2(size=33554432) l2:2(size=1048576) l1d:1(size=32768) core:1 pu:2";
    let expected = Topology::from_sysfs(&two_sockets().0);
    assert_eq!(Topology::from_hwloc_synthetic(description), Ok(expected));
    let error = Topology::from_hwloc_synthetic("nonsense").unwrap_err();
    assert_eq!(error.status(), Status::InvalidParam);
}

#[test]
fn offline_cpus_are_left_out_and_node_numbers_may_have_gaps() {
    let sys = two_sockets();
    sys.write("devices/system/cpu/online", "0-6,8-15\n");
    sys.write("devices/system/node/node0/distance", "10 21 80\n");
    sys.write("devices/system/node/node10/cpulist", "\n");
    let machine = Topology::from_sysfs(&sys.0);
    assert_eq!(machine.packages(), [cpus("0-6"), cpus("8-15")]);
    assert_eq!([1, 10, 2].map(|to| machine.distance(0, to)), [Some(21), Some(80), None]);
    assert!(machine.nodes()[2].cpus.is_empty());
}

#[test]
fn without_sysfs_the_allowed_cpus_are_one_node() {
    let machine = Topology::from_sysfs(&Scratch::new().0);
    let allowed = topology::affinity().unwrap();
    assert_eq!((machine.cpus(), machine.cores().len()), (&allowed, allowed.len()));
    assert_eq!((machine.nodes().len(), &machine.nodes()[0].cpus), (1, &allowed));
    assert_eq!(machine.packages(), [allowed]);
}

#[test]
fn a_pair_is_two_cores_as_close_as_is_allowed() {
    let machine = Topology::from_sysfs(&two_sockets().0);
    for (allowed, expected) in [
        ("0-15", Some((0, 2))),
        ("0,4,9,11", Some((9, 11))),
        ("0,8,12", Some((8, 12))),
        ("0,1,8", Some((0, 8))),
        ("0,1", Some((0, 1))),
        ("3,99", None),
    ] {
        assert_eq!(machine.nearest_pair(&cpus(allowed)), expected, "{allowed}");
    }
}

#[test]
fn devices_are_ordered_by_their_distance_from_the_cpus() {
    let sys = two_sockets();
    let machine = Topology::from_sysfs(&sys.0);
    let places = [("a", "-1", "0-15"), ("b", "0", ""), ("c", "1", "8-11"), ("d", "1", "12-15")];
    fs::create_dir(sys.0.join("class")).unwrap();
    for (name, node, near) in places {
        sys.write(&format!("devices/pci/{name}/numa_node"), node);
        sys.write(&format!("devices/pci/{name}/local_cpulist"), near);
        let port = sys.write(&format!("devices/pci/{name}/net/{name}/mtu"), "1500");
        symlink(port.parent().unwrap(), sys.0.join("class").join(name)).unwrap();
    }
    let locate = |name: &&str| machine.locate(sys.0.join("class").join(name));
    assert_eq!((locate(&"b").node, locate(&"b").cpus), (Some(0), cpus("0-7")));
    assert_eq!((locate(&"absent").node, locate(&"absent").cpus), (None, cpus("0-15")));

    for (from, expected) in [("0", ["b", "a", "c", "d"]), ("12-13", ["d", "c", "a", "b"])] {
        let mut devices = ["a", "b", "c", "d"];
        machine.sort_nearest_first(&cpus(from), &mut devices, locate);
        assert_eq!(devices, expected);
    }
}

#[test]
fn pinning_affects_only_the_calling_thread() {
    let allowed = topology::affinity().unwrap();
    assert_eq!(allowed.intersection(Topology::discover().cpus()), allowed);
    let one: CpuSet = allowed.iter().take(1).collect();
    let pinned = thread::spawn(move || {
        topology::pin(&one).unwrap();
        let impossible = CpuSet::from_iter([usize::MAX]);
        assert_eq!(topology::pin(&impossible).unwrap_err().status(), Status::InvalidParam);
        assert_eq!(topology::affinity(), Ok(one));
    });
    pinned.join().unwrap();
    assert_eq!(topology::affinity(), Ok(allowed));
}
