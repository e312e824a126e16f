//! The lanes to a peer.

use std::rc::Rc;
use std::sync::Arc;

use uct::Lane;

use crate::core::{Counters, Table};

/// The lanes that are in use.
pub(crate) struct Lanes {
    pub messages: Lane,
    /// A second lane that reaches any memory, if the first does not.
    pub bulk: Option<Box<Lane>>,
    pub table: Rc<Table>,
    /// A copy of `table.counters`, which saves a load.
    pub counters: Arc<Counters>,
}

impl Lanes {
    /// The lane for put and get on any memory.
    pub fn bulk(&mut self) -> &mut Lane {
        self.bulk.as_deref_mut().unwrap_or(&mut self.messages)
    }
}
