//! Which CPUs each side runs on, and whether its threads have to share them.

use std::fs;

use anyhow::{Context, Result, ensure};
use ucs::topology::{CpuSet, Topology, affinity, pin};

use crate::side::Side;

/// This side's CPUs, and what it knows of the peer's.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    cpus: Vec<usize>,
    /// Whether the user or `--pair` chose `cpus`.
    chosen: bool,
    /// The CPUs that the process started with.
    inherited: CpuSet,
    /// The peer's CPUs, if it is on this machine.
    peer_cpus: Option<Vec<usize>>,
}

impl Placement {
    /// Pins the calling thread, and those that it starts, to `cpus`, unless that is empty.
    pub fn pin(cpus: &[usize]) -> Result<Self> {
        let inherited = affinity()?;
        if cpus.is_empty() {
            return Ok(Self { cpus: inherited.iter().collect(), inherited, ..Self::default() });
        }
        pin(&cpus.iter().copied().collect())?;
        let granted = affinity()?;
        for &cpu in cpus {
            ensure!(granted.contains(cpu), "cannot run on CPU {cpu}; give -c some of {inherited}");
        }
        Ok(Self { cpus: cpus.to_vec(), chosen: true, inherited, peer_cpus: None })
    }

    /// Learns whether the peer runs on this machine, and on which CPUs.
    pub fn exchange_cpus(&mut self, side: &Side) -> Result<()> {
        let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let answer = side.exchange(&serde_json::to_vec(&(&machine, &self.cpus))?)?;
        let (peer_machine, peer_cpus): (Option<String>, Vec<usize>) =
            serde_json::from_slice(&answer).context("the peer did not say where it runs")?;
        self.peer_cpus = (machine.is_some() && machine == peer_machine).then_some(peer_cpus);
        Ok(())
    }

    /// Whether `threads` on each side are more than there are CPUs for.
    pub fn is_oversubscribed(&self, threads: usize) -> bool {
        let count = |lists: &[&[usize]]| lists.concat().into_iter().collect::<CpuSet>().len();
        count(&[&self.cpus]) < threads
            || self.peer_cpus.as_ref().is_some_and(|peer| count(&[&self.cpus, peer]) < 2 * threads)
    }

    /// What the user should know before trusting figures from `threads` threads.
    pub fn warning(&self, threads: usize) -> Option<&'static str> {
        if self.is_oversubscribed(threads) {
            Some(
                "there is not a CPU for every thread of the test, so they yield to each other \
                 and the figures mostly measure the scheduler",
            )
        } else if !self.chosen && self.cpus.len() > threads {
            Some("this process is not pinned, so the figures will vary; use -c CPU or --pair")
        } else {
            None
        }
    }

    /// Gives the calling thread, number `index` of several, its own CPU of those chosen.
    pub fn pin_thread(&self, index: usize) -> Result<()> {
        if self.chosen {
            pin(&CpuSet::from_iter([self.cpus[index % self.cpus.len()]]))?;
        }
        Ok(())
    }

    /// Lets a thread that is not measured run on any CPU, so that it need not disturb a measured
    /// one.
    pub fn unpin_thread(&self) {
        // If this fails, the thread only stays where it is.
        let _ = pin(&self.inherited);
    }
}

/// The CPUs of a `--pair`'s server and client: halves of `given`, or else a choice.
pub fn split(given: &[usize], threads: usize) -> Result<(Vec<usize>, Vec<usize>)> {
    if !given.is_empty() {
        return Ok(halves(given));
    }
    let allowed = affinity()?;
    let topology = Topology::discover();
    if let (1, Some((server, client))) = (threads, topology.nearest_pair(&allowed)) {
        return Ok((vec![server], vec![client]));
    }
    // Two hardware threads of one core slow each other, so each core is used once before any twice.
    let place_in_core = |&cpu: &usize| {
        topology.cores().iter().find_map(|core| core.iter().position(|sibling| sibling == cpu))
    };
    let mut cpus: Vec<usize> = allowed.iter().collect();
    cpus.sort_by_key(place_in_core);
    cpus.truncate(2 * threads);
    Ok(halves(&cpus))
}

fn halves(cpus: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let (server, client) = cpus.split_at(cpus.len() / 2);
    (if server.is_empty() { client } else { server }.to_vec(), client.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(cpus: &[usize], peer_cpus: Option<&[usize]>) -> Placement {
        Placement { cpus: cpus.into(), peer_cpus: peer_cpus.map(Vec::from), ..Placement::default() }
    }

    #[test]
    fn sides_are_oversubscribed_only_when_threads_outnumber_their_cpus() {
        assert!(placed(&[0], Some(&[0])).is_oversubscribed(1));
        assert!(placed(&[0, 1], Some(&[0, 1])).is_oversubscribed(2));
        assert!(placed(&[0], None).is_oversubscribed(2));
        assert!(!placed(&[0], Some(&[1])).is_oversubscribed(1));
        assert!(!placed(&[0], None).is_oversubscribed(1));
    }

    #[test]
    fn a_process_that_is_not_pinned_is_warned() {
        assert!(placed(&[0, 1], None).warning(1).is_some_and(|text| text.contains("not pinned")));
        assert_eq!(placed(&[1], None).warning(1), None);
    }

    #[test]
    fn a_pair_shares_a_lone_cpu_and_halves_a_list() {
        assert_eq!(split(&[3], 1).unwrap(), (vec![3], vec![3]));
        assert_eq!(split(&[5, 4, 1, 0], 2).unwrap(), (vec![5, 4], vec![1, 0]));
    }
}
