//! Flags of UCX's tool that mean nothing here. They parse, so that the refusal can say why.

use anyhow::{Result, bail};
use clap::Args;

#[derive(Args, Clone, Debug)]
pub struct Foreign {
    #[arg(short = 'a', hide = true)]
    accelerator: Option<String>,
    #[arg(short = 'L', hide = true)]
    cooperation_level: Option<String>,
    #[arg(short = 'F', hide = true)]
    device_window: Option<String>,
    #[arg(short = 'Y', hide = true)]
    channel_mode: Option<String>,
    #[arg(short = 'g', long, hide = true)]
    daemon_local: Option<String>,
    #[arg(short = 'G', long, hide = true)]
    daemon_remote: Option<String>,
    #[arg(short = 'K', hide = true)]
    mad_port: Option<String>,
    #[arg(short = 'P', hide = true)]
    mpi: Option<String>,
    #[arg(short = 'A', hide = true)]
    async_mode: Option<String>,
    #[arg(short = 'B', hide = true)]
    nonblocking_map: bool,
    #[arg(short = 'X', hide = true)]
    extra_info: bool,
}

impl Foreign {
    pub fn refuse(&self) -> Result<()> {
        const GPU: &str = "it is for GPU tests, and rucx moves only host memory";
        const DAEMON: &str = "rucx has no offload daemon";
        const SOCKET: &str = "the two sides meet over TCP (see -p) or with --pair";
        let flags = [
            (self.accelerator.is_some(), 'a', GPU),
            (self.cooperation_level.is_some(), 'L', GPU),
            (self.device_window.is_some(), 'F', GPU),
            (self.channel_mode.is_some(), 'Y', GPU),
            (self.daemon_local.is_some(), 'g', DAEMON),
            (self.daemon_remote.is_some(), 'G', DAEMON),
            (self.mad_port.is_some(), 'K', SOCKET),
            (self.mpi.is_some(), 'P', SOCKET),
            (self.async_mode.is_some(), 'A', "rucx does its background work in only one way"),
            (self.nonblocking_map, 'B', "the test's buffers are ready before the clock starts"),
            (self.extra_info, 'X', "UCX_PROTO_INFO=y prints the protocols in use"),
        ];
        match flags.into_iter().find(|(given, ..)| *given) {
            Some((_, flag, reason)) => bail!("-{flag} is not supported: {reason}; leave it out"),
            None => Ok(()),
        }
    }
}
