//! Large messages by cross-memory attach: the receiver reads one half while the sender writes the
//! other. The buffers are mapped before the fork, so each side knows the other's addresses.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Release;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use crate::pair::{Pair, Traffic};
use crate::shared::{APART, await_at_least, buffer, words};

const PAGE: usize = 4096;
/// Messages of a stream that one side may be ahead of the other.
const WINDOW: u64 = 2;

pub fn measure(pair: &Pair, size: usize, huge_pages: bool) -> Result<f64> {
    let (mut source, mut target) = (buffer(size, huge_pages)?, buffer(size, huge_pages)?);
    let counters = words(2 * APART)?;
    pair.time(|side| {
        source.fill(1);
        target.fill(2);
        // Yama lets a process into its parent only by invitation. Without Yama the call fails, and
        // none is needed.
        // SAFETY: the call takes no pointers.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, side.peer.as_raw() as libc::c_ulong) };
        let halves = Halves {
            peer: side.peer,
            source: source.as_mut_ptr(),
            target: target.as_mut_ptr(),
            size,
            middle: size / 2 / PAGE * PAGE,
        };

        // Each counter is 1 once its side is ready, and goes up with each half that it copies.
        let (first, second) = (&counters[0], &counters[APART]);
        let (ours, theirs) = if side.leads { (first, second) } else { (second, first) };
        let mut done = 1;
        ours.store(done, Release);
        await_at_least(theirs, done);

        Ok(move |numbers: Range<u64>| {
            let (turns, lead) = match pair.traffic {
                Traffic::PingPong => (&[side.leads, !side.leads][..], 0),
                Traffic::Stream => (&[side.leads][..], WINDOW - 1),
            };
            for _ in numbers {
                for &sends in turns {
                    halves.copy_ours(sends)?;
                    done += 1;
                    ours.store(done, Release);
                    await_at_least(theirs, done - lead);
                }
            }
            await_at_least(theirs, done);
            Ok(())
        })
    })
}

/// The two buffers, which have the same addresses in both processes.
struct Halves {
    peer: Pid,
    source: *mut u8,
    target: *mut u8,
    size: usize,
    middle: usize,
}

impl Halves {
    fn copy_ours(&self, sends: bool) -> Result<()> {
        let half = if sends { self.middle..self.size } else { 0..self.middle };
        let part = |buffer: *mut u8| libc::iovec {
            iov_base: buffer.wrapping_add(half.start).cast(),
            iov_len: half.len(),
        };
        let (source, target, peer) = (part(self.source), part(self.target), self.peer.as_raw());
        // SAFETY: both parts lie within buffers that stay mapped in both processes, and that
        // neither reads or writes through a reference while the loop runs.
        let copied = unsafe {
            if sends {
                libc::process_vm_writev(peer, &source, 1, &target, 1, 0)
            } else {
                libc::process_vm_readv(peer, &target, 1, &source, 1, 0)
            }
        };
        let copied = usize::try_from(copied).map_err(|_| io::Error::last_os_error());
        let copied = copied.context("cannot use cross-memory attach (it needs ptrace rights)")?;
        ensure!(copied == half.len(), "only {copied} of {} bytes were copied", half.len());
        Ok(())
    }
}
