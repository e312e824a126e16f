//! The limits on locked memory and on descriptors.

use nix::sys::resource::{self, RLIM_INFINITY, getrlimit};
use ucs::config::Bytes;
use uct::Resource;

use super::devices::is_rdma;
use super::findings::{Area, Findings};

/// Room for a few thousand peers, beside the application's own files.
const ENOUGH_FILES: u64 = 4096;

pub fn check(available: &[Resource], findings: &mut Findings) {
    let limits = |kind| getrlimit(kind).unwrap_or((RLIM_INFINITY, RLIM_INFINITY));
    match limits(resource::Resource::RLIMIT_MEMLOCK) {
        (RLIM_INFINITY, _) => findings.ok(Area::Limits, "locked memory is unlimited"),
        (soft, hard) => {
            let text = format!("locked memory is limited to {}", Bytes(soft as usize));
            if available.iter().any(is_rdma) {
                let text =
                    format!("{text}, so RDMA serves few peers, and large buffers are copied");
                let remedy = match hard {
                    RLIM_INFINITY => "run ulimit -l unlimited before the job",
                    _ => {
                        "set memlock to unlimited in /etc/security/limits.conf, and \
                         LimitMEMLOCK=infinity for the service that starts jobs"
                    }
                };
                findings.warning(Area::Limits, text, remedy);
            } else {
                findings.ok(Area::Limits, format!("{text}, which matters only to RDMA"));
            }
        }
    }
    let (soft, hard) = limits(resource::Resource::RLIMIT_NOFILE);
    let text = format!("a process may open {soft} files");
    if soft >= ENOUGH_FILES {
        return findings.ok(Area::Limits, text);
    }
    let remedy = match hard {
        ENOUGH_FILES.. => format!("run ulimit -n {hard} before the job"),
        _ => "raise nofile in /etc/security/limits.conf, and LimitNOFILE for the service that \
              starts jobs"
            .into(),
    };
    findings.warning(
        Area::Limits,
        format!("{text}, and needs one for each connected peer"),
        remedy,
    );
}
