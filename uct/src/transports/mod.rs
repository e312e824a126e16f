//! The list of transports. A new one has a folder of its own, and entries here, in [interfaces] and
//! in [lane].
//!
//! Lanes and interfaces are dispatched by `match` and by field, so the data path has no indirect
//! call.

mod interfaces;
mod lane;
mod set;

use std::sync::Arc;

pub(crate) use interfaces::{Interfaces, Opened};
pub use lane::Lane;
pub(crate) use set::TransportSet;
use ucs::config::{Config, Group, Table};
use ucs::{Error, Result, Status};

use crate::alternatives::Alternatives;
use crate::context::Devices;
use crate::contract::Domain;
use crate::mlx5::{Direct, Dynamic};
use crate::verbs::{self, Portable};
use crate::{Reach, cm, cma, loopback, rc, selection, shm, tcp};

/// The settings of all transports, for [`Config::load`].
pub const SETTINGS: &[&Table] = &[
    selection::Settings::TABLE,
    cm::Settings::TABLE,
    shm::Settings::TABLE,
    tcp::Settings::TABLE,
    verbs::Settings::TABLE,
    ucs::rcache::Settings::TABLE,
];

pub(crate) struct Transport {
    pub name: &'static str,
    /// The transport's name, or the names of its [`Alternatives`], each with the aliases that
    /// select it in `UCX_TLS`.
    pub names: &'static [(&'static str, &'static [&'static str])],
    pub reach: Reach,
    /// The transport runs on RDMA devices, which most machines lack.
    pub needs_adapter: bool,
    pub open: fn(&Config, &Devices) -> Result<Arc<dyn Domain>>,
}

/// A transport's place in this table is its number in addresses and handshakes. Of those that need
/// an adapter, the preferred one comes first.
pub(crate) const TRANSPORTS: &[Transport] = &[
    Transport {
        name: "self",
        names: &[("self", &[])],
        reach: Reach::Worker,
        needs_adapter: false,
        open: loopback::open,
    },
    Transport {
        name: "shm",
        names: &[("shm", &["sm", "mm", "posix", "sysv"])],
        reach: Reach::Host,
        needs_adapter: false,
        open: shm::open,
    },
    Transport {
        name: "cma",
        names: &[("cma", &["sm", "shm"])],
        reach: Reach::Host,
        needs_adapter: false,
        open: cma::open,
    },
    Transport {
        name: "tcp",
        names: &[("tcp", &[])],
        reach: Reach::Network,
        needs_adapter: false,
        open: tcp::open,
    },
    Transport {
        name: "dc_mlx5",
        names: &[("dc_mlx5", &["ib", "dc", "dc_x"])],
        reach: Reach::Network,
        needs_adapter: true,
        open: open_dc,
    },
    Transport {
        name: "rc",
        names: &[("rc_mlx5", &["ib", "rc", "rc_x"]), ("rc_verbs", &["ib", "rc", "rc_v"])],
        reach: Reach::Network,
        needs_adapter: true,
        open: open_rc,
    },
];

fn open_dc(config: &Config, devices: &Devices) -> Result<Arc<dyn Domain>> {
    Ok(rc::domain::<Dynamic>(config, devices)?
        .unwrap_or_else(|| Arc::new(Alternatives(Vec::new()))))
}

fn open_rc(config: &Config, devices: &Devices) -> Result<Arc<dyn Domain>> {
    let adapters = devices.adapters(config)?;
    let both = [rc::domain::<Direct>(config, devices)?, rc::domain::<Portable>(config, devices)?];
    if both.iter().all(Option::is_none) && !adapters.devices.is_empty() {
        let why = "rc_mlx5 needs a ConnectX-4 or later and UCX_RC_SRQ_ENABLE=y; UCX_TLS=rc also allows rc_verbs";
        return Err(Error::new(Status::Unsupported, why));
    }
    Ok(Arc::new(Alternatives(both.into_iter().flatten().collect())))
}
