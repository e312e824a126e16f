//! Receive queues: a QP's own ring, and the shared queue, which is a list linked through its WQEs.

use crate::abi::*;
use crate::fabric::{Fabric, Owner};
use crate::memory::{Keyed, Memory};

pub enum Receives {
    None,
    Own(Ring),
    Shared(u32),
}

pub struct Ring {
    buffer: u64,
    record: u64,
    pub size: u32,
    pub stride: usize,
    /// The doorbell record as it was last read, and how far the adapter has come.
    posted: u16,
    taken: u16,
    /// After an overrun no WQE can be trusted.
    overrun: bool,
}

pub struct Srq {
    pub owner: Owner,
    pub pd: u32,
    pub user_handle: u64,
    pub ring: Ring,
    pub head: u16,
    /// If not zero, an event is due when fewer WQEs than this are left.
    pub limit: u32,
    pub events_posted: u32,
}

/// A receive WQE that a message has taken.
pub struct Receive {
    /// What its CQE calls it.
    pub index: u16,
    pub pd: u32,
    pub scatter: Vec<Keyed>,
}

impl Ring {
    pub fn new(buffer: u64, record: u64, size: u32, stride: usize) -> Self {
        Self {
            buffer,
            record: record + 4 * MLX5_RCV_DBR,
            size,
            stride,
            posted: 0,
            taken: 0,
            overrun: false,
        }
    }

    pub fn rewind(&mut self) {
        (self.posted, self.taken, self.overrun) = (0, 0, false);
    }

    fn left(&self) -> u32 {
        self.posted.wrapping_sub(self.taken).into()
    }

    /// Takes the WQE in `slot`, if one is posted. Fails, once, if more than `most` are.
    fn take(
        &mut self,
        memory: Memory,
        slot: u16,
        most: u32,
        fresh: bool,
    ) -> Result<Option<Vec<u8>>, u32> {
        if fresh || self.left() == 0 {
            self.posted = memory.record(self.record).map_or(self.taken, |record| record as u16);
        }
        if self.left() > most && !std::mem::replace(&mut self.overrun, true) {
            return Err(self.left());
        }
        if self.overrun || self.left() == 0 {
            return Ok(None);
        }
        self.taken = self.taken.wrapping_add(1);
        let mut wqe = vec![0; self.stride];
        let address = self.buffer + u64::from(u32::from(slot) % self.size) * self.stride as u64;
        Ok(memory.read(address, &mut wqe).ok().map(|()| wqe))
    }
}

fn scatter_list(segments: &[u8]) -> Vec<Keyed> {
    let all = segments
        .chunks(size_of::<mlx5_wqe_data_seg>())
        .map(|segment| extend::<mlx5_wqe_data_seg>(segment).into());
    all.take_while(|range: &Keyed| range.key != MLX5_INVALID_LKEY).collect()
}

impl Fabric {
    /// Takes the next receive of a QP, if there is one.
    pub fn take_receive(&mut self, number: u32) -> Option<Receive> {
        let qp = self.qp(number);
        let (owner, pd) = (qp.owner, qp.created.pd_handle);
        let taken = match &mut qp.receives {
            Receives::None => Ok(None),
            Receives::Own(ring) => {
                let index = ring.taken;
                let wqe = ring.take(owner.memory, index, ring.size, false);
                wqe.map(|wqe| wqe.map(|wqe| Receive { index, pd, scatter: scatter_list(&wqe) }))
            }
            &mut Receives::Shared(srq) => self.take_shared(srq),
        };
        taken.unwrap_or_else(|posted| {
            self.violation(
                owner,
                format_args!("QP {number:#x}: receive queue overrun: {posted} WQEs are posted"),
            );
            self.break_qp(number, Some(IBV_EVENT_QP_FATAL));
            None
        })
    }

    fn take_shared(&mut self, number: u32) -> Result<Option<Receive>, u32> {
        let srq = self.srqs.get_mut(&number).expect("an SRQ outlives its QPs");
        // The link is followed as a WQE is taken, so software must keep one back as the list's tail.
        let Some(wqe) =
            srq.ring.take(srq.owner.memory, srq.head, srq.ring.size - 1, srq.limit != 0)?
        else {
            return Ok(None);
        };
        let (link, segments) = wqe.split_at(size_of::<mlx5_wqe_srq_next_seg>());
        let receive = Receive { index: srq.head, pd: srq.pd, scatter: scatter_list(segments) };
        srq.head = (u32::from(extend::<mlx5_wqe_srq_next_seg>(link).next_wqe_index.get())
            % srq.ring.size) as u16;
        if srq.ring.left() < srq.limit {
            srq.limit = 0;
            let events = self.contexts[&srq.owner.context].events.as_ref();
            srq.events_posted += events
                .map_or(0, |file| file.post_async(srq.user_handle, IBV_EVENT_SRQ_LIMIT_REACHED));
        }
        Ok(Some(receive))
    }
}
