//! Doorbells: checks each against its record and its WQE, and fetches the work that it rings.
//!
//! Work is fetched up to the WQE that a ring names, and no further. So one that is never rung is never sent.

use std::time::Duration;

use zerocopy::big_endian::U32;

use crate::abi::*;
use crate::counters::Counter;
use crate::fabric::{ContextId, Fabric};
use crate::memory::DmaError;
use crate::qp::{DoorbellPage, Qp, Transport};
use crate::requester::Work;
use crate::say;
use crate::schedule::Timer;
use crate::wire::Header;
use crate::wqe::Control;

const DOORBELL: usize = 8;

/// No arm command has these bits, and the first one writes zero to its record.
pub const NEVER_ARMED: u32 = u32::MAX;

impl DoorbellPage {
    /// The page number that is mapped has a command in bits 8 to 15, and the index in the bits around them.
    fn at(offset: u64) -> Self {
        let page = (offset >> 12) as u32;
        Self {
            dynamic: page >> 8 & 0xff == MLX5_IB_MMAP_ALLOC_WC,
            index: page & 0xff | page >> 16 << 8,
        }
    }
}

impl Qp {
    fn read_wqe(&self, index: u16) -> Result<Vec<u8>, DmaError> {
        let (driver, block) = (&self.driver, MLX5_SEND_WQE_BB);
        let start = driver.buf_addr + (u64::from(driver.rq_wqe_count) << driver.rq_wqe_shift);
        let size = driver.sq_wqe_count as usize * block;
        let mut wqe = Vec::new();
        let mut length = block;
        while wqe.len() < length {
            let (have, offset) = (wqe.len(), (usize::from(index) * block + wqe.len()) % size);
            wqe.resize(length.min(have + size - offset), 0);
            self.owner.memory.read(start + offset as u64, &mut wqe[have..])?;
            length = usize::from(Control::of(&wqe).blocks()) * block;
        }
        Ok(wqe)
    }

    /// Fetches WQEs until the one that holds the block before `end`.
    fn fetch(&mut self, end: u16) -> Result<(), String> {
        let send = &self.send;
        let (ahead, held) =
            (end.wrapping_sub(send.fetched), send.fetched.wrapping_sub(send.released));
        let mut left = u32::from(ahead);
        if left + u32::from(held) > self.driver.sq_wqe_count {
            let size = self.driver.sq_wqe_count;
            return Err(format!(
                "send queue overrun: {ahead} blocks after {held} that no CQE has freed, of {size}"
            ));
        }
        while left > 0 {
            let wqe = match self.read_wqe(self.send.fetched) {
                Ok(wqe) => wqe,
                Err(DmaError::Gone) => return Ok(()),
                Err(DmaError::Unmapped) => return Err("the send queue is not mapped".into()),
            };
            let work = Work::new(self.send.fetched, wqe);
            self.send.fetched = self.send.fetched.wrapping_add(work.control().blocks());
            left = left.saturating_sub(work.control().blocks().into());
            self.send.waiting.push_back(work);
        }
        Ok(())
    }

    fn ring(&mut self, header: Header, stored: &[u8]) -> Result<(), String> {
        let (rung, record) = (Control::of(stored), header.value as u16);
        let end = rung.index().wrapping_add(rung.blocks());
        if DoorbellPage::at(header.page) != self.page {
            return Err("a doorbell on another page than the QP's".into());
        }
        if !matches!(self.state(), IBV_QPS_RTS | IBV_QPS_ERR) {
            return Err("a doorbell before the QP is ready to send".into());
        }
        if u32::from(record.wrapping_sub(end)) >= self.driver.sq_wqe_count {
            return Err(format!(
                "a doorbell for blocks up to {end}, while the doorbell record says {record}"
            ));
        }
        if end != self.send.fetched {
            self.fetch(end)?;
            // None is left of a process that has ended.
            let last = self
                .send
                .waiting
                .back()
                .filter(|_| self.send.fetched.wrapping_sub(end) as i16 >= 0);
            self.send.last_rung = last.map_or(Vec::new(), |work| work.wqe.clone());
        }
        self.compare(stored)
    }

    fn compare(&self, stored: &[u8]) -> Result<(), String> {
        let wqe = &self.send.last_rung;
        let length = Control::of(wqe).length().max(DOORBELL);
        match stored.iter().zip(wqe).take(length).position(|(stored, queued)| stored != queued) {
            None => Ok(()),
            Some(at) if stored.len() == DOORBELL => {
                Err(format!("a doorbell that differs from its WQE, at byte {at}"))
            }
            Some(at) => Err(format!("a BlueFlame copy that differs from its WQE, at byte {at}")),
        }
    }
}

impl Fabric {
    /// The QP that a doorbell names, if the context may ring it.
    fn rung_qp(&mut self, context: ContextId, stored: &[u8]) -> Option<u32> {
        let (number, owner) = (Control::of(stored).qp(), self.context(context).owner);
        let found =
            self.qps.get(&number).is_some_and(|qp| qp.owner == owner && qp.driver.sq_wqe_count > 0);
        if !found {
            self.violation(
                owner,
                format_args!(
                    "a doorbell for QP {number:#x}, which is no send queue of this context"
                ),
            );
        }
        found.then_some(number)
    }

    fn proceed(&mut self, number: u32, checked: Result<(), String>) {
        if let Err(what) = checked {
            self.violation(self.qps[&number].owner, format_args!("QP {number:#x}: {what}"));
            self.break_qp(number, Some(IBV_EVENT_QP_FATAL));
        }
        self.advance(number);
    }

    pub fn ring(&mut self, context: ContextId, header: Header, stored: &[u8]) {
        let Some(number) = self.rung_qp(context, stored) else { return };
        let owner = self.qps[&number].owner;
        self.count(owner, Counter::Doorbells);
        self.counters.add(owner.device, Counter::BlueFlame, (stored.len() > DOORBELL).into());
        let checked = self.qp(number).ring(header, stored);
        self.proceed(number, checked);
    }

    /// Checks a BlueFlame copy whose first store was taken as a doorbell.
    pub fn copied(&mut self, context: ContextId, stored: &[u8]) {
        let Some(number) = self.rung_qp(context, stored) else { return };
        let qp = &self.qps[&number];
        let (owner, checked) = (qp.owner, qp.compare(stored));
        self.count(owner, Counter::BlueFlame);
        self.proceed(number, checked);
    }

    pub fn arm(&mut self, context: ContextId, record: u32, stored: &[u8]) {
        let [command, number] = extend::<[U32; 2]>(stored).map(U32::get);
        let owner = self.context(context).owner;
        if self.cqs.get(&number).is_none_or(|cq| cq.owner != owner) {
            self.violation(
                owner,
                format_args!("an arm of CQ {number:#x}, which is not of this context"),
            );
        } else if record != command {
            self.violation(
                owner,
                format_args!(
                    "CQ {number:#x}: an arm of {command:#x}, while its record says {record:#x}"
                ),
            );
        } else {
            self.arm_cq(number, command);
        }
    }

    /// Nothing says which QP a garbled store was for, so all that use the page fail.
    pub fn irregular(&mut self, context: ContextId, page: u64, what: &str) {
        let (owner, page) = (self.context(context).owner, DoorbellPage::at(page));
        self.violation(owner, format_args!("on a doorbell page, {what}"));
        for number in self.senders(|qp| qp.owner == owner && qp.page == page) {
            self.break_qp(number, Some(IBV_EVENT_QP_FATAL));
        }
    }

    fn senders(&self, chosen: impl Fn(&Qp) -> bool) -> Vec<u32> {
        let sends = |qp: &Qp| qp.transport != Transport::Dct && qp.driver.sq_wqe_count > 0;
        let live = |qp: &Qp| matches!(qp.state(), IBV_QPS_RTS | IBV_QPS_ERR);
        self.qps
            .iter()
            .filter(|(_, qp)| sends(qp) && live(qp) && chosen(qp))
            .map(|(&number, _)| number)
            .collect()
    }

    /// Explains a hang. It is no violation, since a process may be stopped between its record and its ring.
    pub fn watch_records(&mut self) {
        for number in self.senders(|qp| qp.state() == IBV_QPS_RTS) {
            let qp = self.qp(number);
            let record = qp
                .owner
                .memory
                .record(qp.send_record())
                .map_or(qp.send.fetched, |record| record as u16);
            let (before, looks) = qp.send.unrung;
            qp.send.unrung = (
                record,
                if record == qp.send.fetched { 0 } else { 1 + looks * u32::from(before == record) },
            );
            if qp.send.unrung.1 == 2 {
                say(format_args!(
                    "{}: QP {number:#x}: the WQE at {} was never rung",
                    qp.owner, qp.send.fetched
                ));
                self.count(self.qps[&number].owner, Counter::Unrung);
            }
        }
        self.timers.set(Duration::from_secs(1), Timer::Watch);
    }

    pub fn poll_records(&mut self) {
        let mut busy = false;
        for number in self.senders(|_| true) {
            let qp = self.qp(number);
            let Ok(record) = qp.owner.memory.record(qp.send_record()) else { continue };
            if record as u16 != qp.send.fetched {
                busy = true;
                let fetched = qp.fetch(record as u16);
                qp.send.fetched = if fetched.is_ok() { qp.send.fetched } else { record as u16 };
                self.proceed(number, fetched);
            }
        }
        let arms = self.cqs.iter_mut().filter(|(_, cq)| cq.channel.is_some()).filter_map(
            |(&number, cq)| {
                let record = cq
                    .owner
                    .memory
                    .record(cq.arm_record())
                    .ok()
                    .filter(|&record| record != NEVER_ARMED)?;
                (cq.progress.polled.replace(record) != Some(record)).then_some((number, record))
            },
        );
        for (number, command) in Vec::from_iter(arms) {
            self.arm_cq(number, command);
        }
        let interval = if busy { Duration::ZERO } else { self.poll_interval.mul_f32(1.1) };
        self.poll_interval = interval.clamp(Duration::from_micros(30), Duration::from_millis(1));
        self.timers.set(self.poll_interval, Timer::Poll);
    }
}
