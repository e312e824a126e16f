//! Settings, each with its default and its help.
//!
//! A value comes from, in rising rank: its default, `ucx.conf` files, the environment, and code.
//! Every value in a [`Config`] has passed its setting's parser and check.

mod declare;
mod file;
mod foreign;
mod machine;
mod store;
mod units;
mod value;

use std::fmt;
use std::path::PathBuf;

pub use declare::Table;
#[doc(hidden)]
pub use declare::{Field, Group};
pub use store::{Config, Entry};
#[doc(hidden)]
pub use units::{Bytes, Count, Interval};
#[doc(hidden)]
pub use value::{AllowList, Auto, PortRange, Threshold, Value};

/// What the name of every setting starts with.
const NAMESPACE: &str = "UCX_";

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A line of a configuration file.
    File {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// An environment variable.
    Environment {
        /// Its whole name, with the application's prefix if it has one.
        variable: String,
    },
    /// A call of [`Config::set`].
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Environment { variable } => write!(f, "environment variable {variable}"),
            Self::Code => f.write_str("code"),
        }
    }
}
