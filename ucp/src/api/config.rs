//! Settings.

use ucs::Result;
use ucs::config::{Entry, Group, Table};

use crate::core::Settings;

/// Settings, under UCX's names. `ucx_info -c -f` lists them.
#[derive(Clone, Debug)]
pub struct Config(ucs::config::Config);

fn tables() -> Vec<&'static Table> {
    [uct::SETTINGS, &[Settings::TABLE]].concat()
}

impl Config {
    /// The defaults, overridden by the `ucx.conf` files and then by the environment.
    pub fn from_env() -> Result<Self> {
        ucs::config::Config::load(&tables(), None).map(Self)
    }

    /// Like [`from_env`](Self::from_env), but a variable such as `MPI_UCX_TLS`, for the prefix
    /// `MPI`, overrides `UCX_TLS`.
    pub fn from_env_with_prefix(prefix: &str) -> Result<Self> {
        ucs::config::Config::load(&tables(), Some(prefix)).map(Self)
    }

    /// Reads one more file. The environment still overrides it.
    pub fn read_file(&mut self, path: impl AsRef<std::path::Path>) -> Result<&mut Self> {
        self.0.read_file(path).map(|()| self)
    }

    /// Overrides a setting, named with or without `UCX_`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<&mut Self> {
        self.0.set(name, value).map(|()| self)
    }

    /// Says how many peers a worker will have, which decides between `rc_mlx5` and `dc_mlx5`. It
    /// yields to a number that is set already, such as a user's `UCX_NUM_EPS`.
    ///
    /// ```
    /// let mut config = ucp::Config::default();
    /// config.expect_peers(1000)?.expect_peers(2)?;
    /// let entry = config.entries().find(|entry| entry.name() == "UCX_NUM_EPS").unwrap();
    /// assert_eq!(entry.value(), "1000");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn expect_peers(&mut self, count: usize) -> Result<&mut Self> {
        let is_open = |entry: &Entry| {
            entry.name() == "UCX_NUM_EPS" && entry.value().trim().eq_ignore_ascii_case("auto")
        };
        if self.entries().any(is_open) { self.set("NUM_EPS", &count.to_string()) } else { Ok(self) }
    }

    /// Every setting, with its value and where that came from.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.0.entries()
    }

    /// The same settings, for the layers beneath.
    #[doc(hidden)]
    pub fn as_ucs(&self) -> &ucs::config::Config {
        &self.0
    }
}

impl Default for Config {
    /// The defaults alone, whatever files and the environment say.
    fn default() -> Self {
        Self(ucs::config::Config::defaults(&tables()))
    }
}
