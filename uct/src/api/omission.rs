//! The devices, ports and transports that a machine has and a context does not use.

use std::fmt::{self, Display};

/// A device, port or transport that the settings allow, and that is not used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Omission {
    /// What is not used.
    pub name: String,
    /// Why not.
    pub cause: String,
    /// What the user can do.
    pub remedy: String,
    /// Whether something is broken. It is usual, for example, that a port has no cable.
    pub is_fault: bool,
}

impl Omission {
    pub(crate) fn fault(name: &str, cause: impl Display, remedy: &str) -> Self {
        Self { name: name.into(), cause: cause.to_string(), remedy: remedy.into(), is_fault: true }
    }

    pub(crate) fn usual(name: &str, cause: impl Display, remedy: &str) -> Self {
        Self { is_fault: false, ..Self::fault(name, cause, remedy) }
    }

    /// A fault is warned of once in a process, however many contexts meet it.
    pub(crate) fn log(&self) {
        if self.is_fault {
            super::warn_once(self, self);
        } else {
            ucs::info!("{self}");
        }
    }
}

impl Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is not used: {}; {}", self.name, self.cause, self.remedy)
    }
}
