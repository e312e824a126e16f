//! Any bytes as a `ucx.conf`: it is refused with its name, or gives settings that can be read, and
//! that read back the same from the lines that `ucx_info -c` prints.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use nix::sys::memfd::{MFdFlags, memfd_create};
use ucs::Result;

use crate::Config;
use crate::core::Settings;

fn read(bytes: &[u8]) -> Result<Config> {
    let mut file = File::from(memfd_create(c"ucx.conf", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let mut config = Config::default();
    config.read_file(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    Ok(config)
}

pub(super) fn samples() -> Vec<Vec<u8>> {
    let section =
        "[a]\r\nCPU vendor = *\nexport ucx_tls='^tcp' # b\nUCX_RNDV_THRESH: intra:1k,inter:inf";
    let wide = [0xfeff].into_iter().chain(section.encode_utf16()).flat_map(u16::to_le_bytes);
    let defaults = Config::default();
    let lines = defaults.entries().map(|entry| entry.assignment().into_bytes());
    lines.chain([section.into(), wide.collect(), b"UCX_LOG_FILE=a'b\"c#d".into()]).collect()
}

pub(super) fn check(bytes: &[u8]) {
    let config = match read(bytes) {
        Ok(config) => config,
        Err(error) => return assert!(error.to_string().contains("/proc/self/fd/"), "{error}"),
    };
    config.as_ucs().get::<Settings>().unwrap();
    assert!(!config.as_ucs().warnings().concat().contains(char::is_control));
    let changed = || config.entries().filter(|entry| entry.value() != entry.default_value());
    let printed: String = changed().map(|entry| entry.assignment() + "\n").collect();
    let again = read(printed.as_bytes()).unwrap();
    for (entry, again) in config.entries().zip(again.entries()) {
        assert_eq!(entry.value(), again.value(), "{printed}");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_file_is_refused_by_name_or_reads_back(
            mut bytes in select(samples()), at: Index, text in "[-0-9.,:^ eµkMs'\"#;=\n\x1b]{0,6}",
        ) {
            let at = bytes.len() - at.index(bytes.len().min(12));
            bytes.splice(at..at, text.bytes());
            check(&bytes);
        }
    }
}
