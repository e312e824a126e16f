//! Finding the RDMA devices and their ports.
//!
//! A machine whose kernel lists no device is told by one look at sysfs, and loads no library.

use std::ffi::{CStr, c_char, c_int};
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::config::{Auto, Bytes};
use ucs::rcache::{self, Cache};
use ucs::topology::{Locality, Topology};
use ucs::{Error, Result, Status};

use super::events::Alarms;
use super::executor::Executor;
use super::library::Library;
use super::objects::{Pd, check};
use super::registration::Registrar;
use super::settings::{Settings, Wish};
use super::sys::*;
use super::{AdapterKeys, warn_once};

/// A table of GIDs is long, and nearly all of it is empty.
const LONGEST_GID_GAP: u8 = 32;
const FULL_MEMBER: u16 = 0x8000;

/// An open adapter.
pub(crate) struct Device {
    /// Its place among the context's devices, by which keys name it.
    pub index: u8,
    pub attributes: ibv_device_attr,
    /// Those that are active and allowed.
    pub ports: Vec<PortInfo>,
    pub cache: Cache<Registrar>,
    pub alarms: Alarms,
    pub(super) executor: Executor,
    pub settings: Arc<Settings>,
    pub pd: Arc<Pd>,
    locality: Locality,
    path: PathBuf,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    /// It is of RoCE v2, whose packets are UDP.
    pub is_routed: bool,
}

impl Gid {
    pub fn ip(&self) -> IpAddr {
        self.value.to_canonical()
    }
}

pub(crate) struct PortInfo {
    /// As `UCX_NET_DEVICES` spells it.
    pub name: String,
    pub number: u8,
    pub attributes: ibv_port_attr,
    /// Those that it may send from, the likeliest first.
    pub gids: Vec<Gid>,
    pub pkey: u16,
    pub pkey_index: u16,
    pub(super) is_down: AtomicBool,
}

/// A port with its device.
#[derive(Clone)]
pub(crate) struct Port {
    pub device: Arc<Device>,
    index: usize,
}

impl std::ops::Deref for Port {
    type Target = PortInfo;

    fn deref(&self) -> &PortInfo {
        &self.device.ports[self.index]
    }
}

fn text(characters: &[c_char]) -> String {
    let bytes: Vec<u8> = characters.iter().map(|&character| character as u8).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}

pub(crate) fn kernel_lists_devices() -> bool {
    // libibverbs honours this variable too.
    let sysfs = PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    let mut entries = sysfs.join("class/infiniband_verbs").read_dir().into_iter().flatten();
    entries.any(|entry| entry.is_ok_and(|entry| entry.file_name() != "abi_version"))
}

fn protect_from_forks(library: &Library, wish: Wish) -> Result<()> {
    // A kernel that copies pinned pages at a fork needs no protection, which would only split mappings.
    // SAFETY: the calls take no argument.
    unsafe {
        let is_needed =
            library.ibv_is_fork_initialized.is_none_or(|ask| ask() == IBV_FORK_DISABLED);
        match (wish != Wish::No && is_needed).then(|| check((library.ibv_fork_init)())) {
            Some(Err(cause)) if wish == Wish::Yes => {
                Err(Error::os("protect registered memory from forks (UCX_IB_FORK_INIT)", cause))
            }
            _ => Ok(()),
        }
    }
}

/// Opens each device that has an active port with a name that `allows` accepts. One that fails to
/// open is left out with a warning.
pub(super) fn discover(
    settings: &Arc<Settings>,
    cache: &rcache::Settings,
    allows: &dyn Fn(&str) -> bool,
) -> Result<Vec<Arc<Device>>> {
    let library = match kernel_lists_devices().then(Library::get) {
        Some(Ok(library)) => library,
        // A container sees its host's devices in sysfs even if it was given none.
        Some(Err(error)) if Path::new("/dev/infiniband").exists() => return Err(error),
        _ => return Ok(Vec::new()),
    };
    protect_from_forks(library, settings.fork_init)?;
    let mut count = 0;
    // SAFETY: the call writes the count.
    let list = unsafe { (library.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        return Err(Error::os("list the RDMA devices", std::io::Error::last_os_error()));
    }
    // SAFETY: the list has that many devices, which last until it is freed.
    let mut found: Vec<_> =
        (0..count as usize).map(|at| unsafe { (*list.add(at), **list.add(at)) }).collect();
    // iWARP connects only through the kernel's connection manager.
    found.retain(|(_, device)| device.transport_type == IBV_TRANSPORT_IB);
    found.sort_by_cached_key(|(_, device)| (text(&device.name).len(), text(&device.name)));
    let (mut devices, topology) = (Vec::new(), Topology::discover());
    for (raw, device) in found {
        let (name, path) = (text(&device.name), PathBuf::from(text(&device.ibdev_path)));
        let mut ports = path.join("ports").read_dir().into_iter().flatten().flatten();
        if !ports.any(|port| allows(&format!("{name}:{}", port.file_name().display()))) {
            continue;
        }
        if devices.len() == AdapterKeys::DEVICES {
            let most = AdapterKeys::DEVICES;
            warn_once(
                "count",
                format!(
                    "{name} is not used: the limit is {most} adapters (choose with UCX_NET_DEVICES)"
                ),
            );
            break;
        }
        let place = (devices.len() as u8, topology.locate(&path), path);
        // SAFETY: the list is freed below.
        let pd = unsafe { Pd::open(library, raw, &name) };
        match pd.and_then(|pd| Device::new(pd.into(), place, settings, cache, allows)) {
            Ok(device) => devices.extend((!device.ports.is_empty()).then(|| Arc::new(device))),
            Err(error) => warn_once(&name, format_args!("{name} is not used: {error}")),
        }
    }
    // SAFETY: an open device does not need the list.
    unsafe { (library.ibv_free_device_list)(list) };
    Ok(devices)
}

impl Device {
    fn new(
        pd: Arc<Pd>,
        (index, locality, path): (u8, Locality, PathBuf),
        settings: &Arc<Settings>,
        cache: &rcache::Settings,
        allows: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let mut attributes = ibv_device_attr::zeroed();
        // SAFETY: the call fills the struct.
        check(unsafe { (pd.library.ibv_query_device)(pd.context(), &mut attributes) })
            .map_err(|cause| pd.failed("read the limits", cause))?;
        let mut ports = Vec::new();
        for number in 1..=attributes.phys_port_cnt {
            let name = format!("{}:{number}", pd.name);
            match allows(&name).then(|| PortInfo::query(&pd, number, &path, settings)) {
                Some(Ok(port)) => ports.extend(port),
                Some(Err(error)) => warn_once(&name, format_args!("{name} is not used: {error}")),
                None => {}
            }
        }
        let registrar =
            Registrar { pd: pd.clone(), is_relaxed: settings.relaxed_ordering == Wish::Yes };
        let (cache, settings) = (Cache::new(&pd.name, registrar, cache), settings.clone());
        let (alarms, executor) = Default::default();
        Ok(Self { index, attributes, ports, cache, alarms, executor, settings, pd, locality, path })
    }

    pub fn has_atomics(&self) -> bool {
        self.attributes.atomic_cap != IBV_ATOMIC_NONE
    }

    pub fn open_ports(self: &Arc<Self>) -> impl Iterator<Item = Port> {
        (0..self.ports.len()).map(|index| Port { device: self.clone(), index })
    }
}

impl PortInfo {
    /// `None` if the port is not active, or has no address.
    fn query(pd: &Pd, number: u8, device: &Path, settings: &Settings) -> Result<Option<Self>> {
        let (library, name) = (pd.library, format!("{}:{number}", pd.name));
        let mut attributes = ibv_port_attr::zeroed();
        // SAFETY: the call fills the struct.
        check(unsafe { (library.ibv_query_port)(pd.context(), number, &mut attributes) })
            .map_err(|cause| pd.failed("read a port's state", cause))?;
        if attributes.state != IBV_PORT_ACTIVE {
            ucs::info!("{name} is not used: it is not active");
            return Ok(None);
        }
        let is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
        let gid = |index: u8| {
            let mut words = [0u64; 2];
            // SAFETY: the call writes one GID.
            let code =
                unsafe { (library.ibv_query_gid)(pd.context(), number, index.into(), &mut words) };
            let value =
                Ipv6Addr::from(<[u8; 16]>::try_from(zerocopy::IntoBytes::as_bytes(&words)).ok()?);
            let kind =
                || std::fs::read(device.join(format!("ports/{number}/gid_attrs/types/{index}")));
            let is_routed =
                || is_roce && kind().is_ok_and(|kind| kind.trim_ascii().ends_with(b"v2"));
            (code == 0 && words[1] != 0).then(|| Gid { index, value, is_routed: is_routed() })
        };
        let mut gids = Vec::new();
        match settings.gid_index {
            Auto::Value(index) => gids.push(gid(index).ok_or_else(|| {
                Error::new(
                    Status::InvalidParam,
                    format!("it has no GID {index} (see UCX_IB_GID_INDEX)"),
                )
            })?),
            Auto::Auto if is_roce => {
                for index in (0..=u8::MAX).take(attributes.gid_tbl_len as usize) {
                    if index - gids.last().map_or(0, |gid: &Gid| gid.index) > LONGEST_GID_GAP {
                        break;
                    }
                    gids.extend(gid(index));
                }
            }
            Auto::Auto => gids.extend(gid(0)),
        }
        gids.sort_by_key(|gid| {
            (!gid.is_routed, gid.value.is_unicast_link_local(), !gid.ip().is_ipv4())
        });
        let (pkey_index, pkey) = Self::find_pkey(pd, number, attributes.pkey_tbl_len, settings)?;
        let is_down = AtomicBool::new(false);
        Ok((!gids.is_empty()).then_some(Self {
            name,
            number,
            attributes,
            gids,
            pkey,
            pkey_index,
            is_down,
        }))
    }

    fn find_pkey(pd: &Pd, port: u8, entries: u16, settings: &Settings) -> Result<(u16, u16)> {
        let read = |index: u16| {
            let mut pkey = 0;
            // SAFETY: the call writes one key.
            let code = unsafe {
                (pd.library.ibv_query_pkey)(pd.context(), port, c_int::from(index), &mut pkey)
            };
            Some((index, u16::from_be(pkey)))
                .filter(|(_, pkey)| code == 0 && pkey & !FULL_MEMBER != 0)
        };
        let table = || (0..entries).filter_map(read);
        match settings.pkey {
            Auto::Value(wanted) => {
                table().find(|(_, pkey)| (pkey ^ wanted) & !FULL_MEMBER == 0).ok_or_else(|| {
                    Error::new(
                        Status::InvalidParam,
                        format!("it is not in partition {wanted:#x} (see UCX_IB_PKEY)"),
                    )
                })
            }
            Auto::Auto => {
                let full = table().find(|(_, pkey)| pkey & FULL_MEMBER != 0);
                Ok(full.or_else(|| table().next()).unwrap_or((0, u16::MAX)))
            }
        }
    }

    pub fn is_roce(&self) -> bool {
        self.attributes.link_layer == IBV_LINK_LAYER_ETHERNET
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    /// The data rate, in gigabits a second.
    pub fn gigabits(&self) -> f64 {
        let lanes = match self.attributes.active_width {
            2 => 4.0,
            4 => 8.0,
            8 => 12.0,
            16 => 2.0,
            _ => 1.0,
        };
        // The three slowest spend a fifth of their signal on its coding, on InfiniBand.
        let coding = if self.is_roce() { 1.0 } else { 0.8 };
        lanes
            * match self.attributes.active_speed {
                1 => 2.5 * coding,
                2 => 5.0 * coding,
                4 => 10.0 * coding,
                8 => 10.0,
                16 => 13.64,
                64 => 50.0,
                128 => 100.0,
                _ => 25.0,
            }
    }
}

impl Port {
    pub fn locality(&self) -> Locality {
        self.device.locality.clone()
    }

    /// What `ucx_info -d` shows of it.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let Device { attributes: device, locality, path, cache, .. } = &*self.device;
        let bus = path.join("device").canonicalize().ok().filter(|bus| bus.join("vendor").exists());
        let bus = bus.and_then(|bus| Some(bus.file_name()?.to_string_lossy().into_owned()));
        let gids = self.gids.iter().map(|gid| {
            let version = if gid.is_routed {
                " (v2)"
            } else if self.is_roce() {
                " (v1)"
            } else {
                ""
            };
            format!("{}: {}{version}", gid.index, gid.ip())
        });
        let unknown = || "unknown".to_owned();
        vec![
            ("link layer", if self.is_roce() { "Ethernet (RoCE)" } else { "InfiniBand" }.into()),
            ("speed", format!("{:.0} Gb/s", self.gigabits())),
            ("MTU", (128u32 << self.attributes.active_mtu.clamp(1, 5)).to_string()),
            ("LID", self.attributes.lid.to_string()),
            ("GIDs", gids.collect::<Vec<_>>().join(", ")),
            ("partition key", format!("{:#06x}", self.pkey)),
            (
                "adapter",
                format!(
                    "vendor {:#x}, part {}, firmware {}",
                    device.vendor_id,
                    device.vendor_part_id,
                    text(&device.fw_ver)
                ),
            ),
            ("PCI address", bus.unwrap_or_else(|| "none".into())),
            ("NUMA node", locality.node.map_or_else(unknown, |node| node.to_string())),
            ("nearest CPUs", locality.cpus.to_string()),
            (
                "queue pairs",
                format!("<= {}, of <= {} work requests", device.max_qp, device.max_qp_wr),
            ),
            (
                "shared receives",
                if device.max_srq > 0 {
                    format!("<= {}", device.max_srq_wr)
                } else {
                    "none".into()
                },
            ),
            (
                "registrations",
                format!("<= {}, of <= {}", device.max_mr, Bytes(device.max_mr_size as usize)),
            ),
            (
                "buffer cache",
                if cache.source().is_some() { "on" } else { "only for allocated memory" }.into(),
            ),
        ]
    }
}
