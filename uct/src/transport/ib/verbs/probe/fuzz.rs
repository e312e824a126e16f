//! Any bytes as a child's report, which a provider can write to as well: the search for devices
//! comes to an end, and no device passes that the report has not closed with an empty line.

use nix::sys::signal::Signal;

use super::{ChildEnd, Verdict, judge};

pub(crate) fn samples() -> Vec<Vec<u8>> {
    let whole = "ibv_get_device_list\nibv_open_device\nibv_close_device\n\n\nibv_create_cq\n";
    [20, 54, whole.len()].map(|len| whole[..len].into()).into()
}

pub(crate) fn check(report: &[u8]) {
    for (devices, end) in
        [(1, ChildEnd::Exited(0)), (2, ChildEnd::Silent), (4, ChildEnd::Signalled(Signal::SIGSEGV))]
    {
        let Ok(verdicts) = judge(report, end, devices, None) else {
            return assert!(report.is_empty());
        };
        assert!((1..=devices).contains(&verdicts.len()));
        let passed = verdicts.iter().filter(|&verdict| *verdict == Verdict::Harmless).count();
        assert!(passed <= report.iter().filter(|&&byte| byte == b'\n').count());
        for verdict in &verdicts[passed..] {
            let (Verdict::Harmful(what) | Verdict::Unloadable(what)) = verdict else {
                panic!("{verdicts:?}");
            };
            assert!(what.len() < 200 && !what.contains(char::is_control), "{what:?}");
        }
    }
}
