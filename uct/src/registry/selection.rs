//! Which transports and devices the user allows.

use ucs::config::AllowList;

use super::table::{TRANSPORTS, Transport};

/// Transports of UCX that a job's settings may name although rucx does not have them.
const ABSENT: &[&str] = &[
    "ud",
    "ud_v",
    "ud_x",
    "ud_verbs",
    "ud_mlx5",
    "gga",
    "gga_mlx5",
    "srd",
    "rdmacm",
    "sockcm",
    "knem",
    "xpmem",
    "ugni",
    "ugni_smsg",
    "ugni_udt",
    "ugni_rdma",
    "cuda",
    "cuda_copy",
    "cuda_ipc",
    "gdr_copy",
    "rocm",
    "rocm_copy",
    "rocm_ipc",
    "rocm_gdr",
    "ze",
    "ze_copy",
    "ze_ipc",
    "gaudi",
    "gaudi_gdr",
    "rc_gda",
];

ucs::settings! {
    /// The choice of transports and devices.
    pub struct Settings("Transports and devices") {
        /// The transports to use: all, a list, or ^ and a list of those to leave out. They are self,
        /// shm, cma, tcp, dc_mlx5, rc_mlx5 and rc_verbs. sm and shm select both shm and cma; posix, sysv and mm select
        /// shm alone, and so does \shm; rc_x selects rc_mlx5, rc_v selects rc_verbs, and rc both;
        /// dc and dc_x select dc_mlx5, and ib all three. Names of UCX's other transports are accepted and select nothing.
        pub(crate) transports: AllowList = ("TLS", "all", check_transports),
        /// The network devices to use: all, a list such as eth0,mlx5_0:1, or ^ and a list of those to
        /// leave out. A name may end in *, which stands for any ending. An adapter without a port
        /// stands for all its ports.
        pub(crate) devices: AllowList = ("NET_DEVICES", "all"),
    }
}

impl Settings {
    pub(super) fn allows_transport(&self, transport: &Transport) -> bool {
        transport.names.iter().any(|named| self.allows_name(named.0))
    }

    pub(super) fn allows_name(&self, name: &str) -> bool {
        let named = all_names().find(|named| named.0 == name);
        named.is_some_and(|named| self.transports.allows(|item| names(item, named)))
    }

    /// Whether the user has listed the transports to use.
    pub(super) fn names_transports(&self) -> bool {
        matches!(self.transports, AllowList::Only(_))
    }

    pub(super) fn allows_device(&self, device: &str) -> bool {
        self.devices.allows(|item| match item.strip_suffix('*') {
            Some(prefix) => device.starts_with(prefix),
            None => device == item || device.split_once(':').is_some_and(|(name, _)| name == item),
        })
    }
}

/// Splits an item of `UCX_TLS` into its name and whether aliases apply. As in UCX, a backslash
/// turns aliases off, and `:aux` marks a transport that serves only to set up connections.
fn parse(item: &str) -> (String, bool) {
    let item = item.to_ascii_lowercase();
    match item.strip_prefix('\\') {
        Some(exact) => (exact.to_owned(), false),
        None => (item, true),
    }
}

fn all_names() -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
    TRANSPORTS.iter().flat_map(|transport| transport.names).copied()
}

fn names(item: &str, (own, others): (&str, &[&str])) -> bool {
    let (name, aliases) = parse(item);
    name == own || (aliases && others.contains(&&*name))
}

fn check_transports(list: &AllowList) -> Result<(), String> {
    let known = |item: &str| {
        let item = item.strip_suffix(":aux").unwrap_or(item);
        ABSENT.contains(&&*parse(item).0) || all_names().any(|named| names(item, named))
    };
    match list.names().iter().find(|item| !known(item)) {
        None => Ok(()),
        Some(item) => {
            let names: Vec<_> = all_names().map(|named| named.0).collect();
            Err(format!("there is no transport {item:?} (there are {})", names.join(", ")))
        }
    }
}
