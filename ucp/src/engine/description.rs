//! What an endpoint uses, and why: for people, and for tools.

use std::fmt;

use crate::core::{ProtocolRange, Table};

/// The transports and protocols of a connected endpoint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Description {
    /// The transports in use, the one for messages first.
    pub transports: Vec<&'static str>,
    /// The protocol for each size of message, when the sender's buffer is contiguous.
    pub contiguous: Vec<ProtocolRange>,
    /// The same for scatter lists and generic datatypes.
    pub noncontiguous: Vec<ProtocolRange>,
    /// Each other transport, with why it is not used.
    pub passed_over: Vec<(&'static str, String)>,
}

impl Description {
    /// `unopened` says why each transport that has no lane to the peer has none.
    pub(crate) fn new(table: &Table, unopened: Vec<(&'static str, Option<String>)>) -> Self {
        let mut transports = vec![table.messages.transport];
        transports.extend(table.bulk.map(|lane| lane.transport));
        transports.dedup();
        let idle = || match table.messages.rma == uct::Rma::Registered && table.bulk.is_none() {
            true => "its connection has failed".into(),
            false => format!("{} is faster", transports[0]),
        };
        let passed_over = (unopened.into_iter().filter(|(name, _)| !transports.contains(name)))
            .map(|(name, why)| (name, why.unwrap_or_else(idle)))
            .collect();
        let [contiguous, noncontiguous] = table.rows.clone();
        Self { transports, contiguous, noncontiguous, passed_over }
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "transports: {}", self.transports.join(", "))?;
        for (title, rows) in
            [("contiguous buffers", &self.contiguous), ("other datatypes", &self.noncontiguous)]
        {
            write!(f, "\n{title}:")?;
            for ProtocolRange { sizes, protocol, transport, .. } in rows {
                let last =
                    if *sizes.end() == usize::MAX { "inf".into() } else { sizes.end().to_string() };
                write!(f, "\n  {:>9} .. {last:<9} {protocol:<23} {transport}", sizes.start())?;
            }
        }
        self.passed_over.iter().try_for_each(|(name, why)| write!(f, "\n{name} is not used: {why}"))
    }
}
