//! Completion queues and shared receive queues.

use libc::{EBUSY, EINVAL, EOPNOTSUPP};
use zerocopy::IntoBytes;

use super::memory::pages;
use super::{Answer, Command, NOTHING, Outcome};
use crate::abi::*;
use crate::completion::Cq;
use crate::device::{MAX_CQ, MAX_QUEUE, MAX_SRQ_SEGMENTS};
use crate::doorbell::NEVER_ARMED;
use crate::fabric::{Fabric, Owner};
use crate::fault::Call;
use crate::receive::{Receives, Ring, Srq};
use crate::schedule::Jitter;

impl Fabric {
    /// Drops a dying object's unread asynchronous events, and returns how many were read.
    pub(super) fn withdraw_events(&self, owner: Owner, handle: u64, posted: u32) -> u32 {
        let events = self.contexts[&owner.context].events.as_ref();
        events.map_or(0, |file| file.withdraw::<ib_uverbs_async_event_desc>(handle, posted))
    }

    pub(super) fn create_cq(&mut self, command: &Command) -> Outcome {
        let owner = command.owner;
        let request = command.as_extended::<ib_uverbs_create_cq, ib_uverbs_ex_create_cq>();
        let driver = command.driver::<ib_uverbs_create_cq, mlx5_ib_create_cq>();
        if request.flags & !IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0
            || driver.cqe_comp_en != 0
            || driver.flags != 0
        {
            return Err(EOPNOTSUPP);
        }
        command.require(
            request.cqe < MAX_CQ && [64, 128].contains(&driver.cqe_size),
            EINVAL,
            "the CQ is too large",
        )?;
        command.require(request.comp_vector == 0, EINVAL, "there is one completion vector")?;
        let channel = self.context(owner.context).channels.get(&request.comp_channel).cloned();
        command.require(
            channel.is_some() || request.comp_channel < 0,
            EINVAL,
            "the channel is not of this context",
        )?;
        let size = (request.cqe + 1).next_power_of_two();
        self.pin(command, pages(0, u64::from(size * driver.cqe_size)))?;
        self.strike_call(owner, Call::CreateCq, None)?;

        let number = self.new_number();
        let cq = Cq {
            owner,
            user_handle: request.user_handle,
            driver,
            size,
            ignores_overrun: request.flags != 0,
            channel,
            jitter: Jitter::new(self.seed, number),
            progress: Default::default(),
        };
        let record = cq.arm_record();
        _ = owner.memory.write(record, NEVER_ARMED.as_bytes());
        self.cqs.insert(number, cq);
        let (base, driver) = (
            ib_uverbs_create_cq_resp { cq_handle: number, cqe: size - 1 },
            mlx5_ib_create_cq_resp { cqn: number },
        );
        let response_length = command.shared_length::<ib_uverbs_ex_create_cq_resp>();
        let answer = match command.extended {
            Some(_) => command.answer(
                &ib_uverbs_ex_create_cq_resp { base, comp_mask: 0, response_length },
                &driver,
            ),
            None => command.answer(&base, &driver),
        };
        Ok(answer.with_record(number, record))
    }

    pub(super) fn destroy_cq(&mut self, command: &Command) -> Outcome {
        let number = command.shared::<ib_uverbs_destroy_cq>().cq_handle;
        command.owns(self.cqs.get(&number).map(|cq| cq.owner))?;
        let used = self
            .qps
            .values()
            .any(|qp| [qp.created.send_cq_handle, qp.created.recv_cq_handle].contains(&number));
        command.require(!used, EBUSY, "the CQ is in use")?;
        let Cq { owner, user_handle, channel, progress, .. } =
            self.cqs.remove(&number).ok_or(EINVAL)?;
        let events = ib_uverbs_destroy_cq_resp {
            comp_events_reported: channel.map_or(0, |file| {
                file.withdraw::<ib_uverbs_comp_event_desc>(user_handle, progress.completion_events)
            }),
            async_events_reported: self.withdraw_events(owner, user_handle, progress.async_events),
        };
        Ok(command.answer(&events, &NOTHING).with_record(number, 0))
    }

    pub(super) fn create_srq(&mut self, command: &Command) -> Outcome {
        let ib_uverbs_create_srq { user_handle, pd_handle: pd, max_wr, max_sge, .. } =
            command.shared();
        let driver = command.driver::<ib_uverbs_create_srq, mlx5_ib_create_srq>();
        command.owns(self.domains.get(&pd).copied())?;
        if driver.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        command.require(
            max_wr < MAX_QUEUE && max_sge <= MAX_SRQ_SEGMENTS,
            EINVAL,
            "the SRQ is too large",
        )?;
        let size = (max_wr + 1).next_power_of_two();
        let stride =
            (1 + max_sge.max(1) as usize).next_power_of_two() * size_of::<mlx5_wqe_data_seg>();
        self.pin(command, pages(0, u64::from(size) * stride as u64))?;
        self.strike_call(command.owner, Call::CreateSrq, None)?;

        let number = self.new_number();
        let ring = Ring::new(driver.buf_addr, driver.db_addr, size, stride);
        self.srqs.insert(
            number,
            Srq {
                owner: command.owner,
                pd,
                user_handle,
                ring,
                head: 0,
                limit: 0,
                events_posted: 0,
            },
        );
        let shared = ib_uverbs_create_srq_resp {
            srq_handle: number,
            max_wr: size - 1,
            max_sge,
            srqn: number,
        };
        Ok(command.answer(&shared, &mlx5_ib_create_srq_resp { srqn: number }))
    }

    fn own_srq(&mut self, command: &Command, number: u32) -> Result<&mut Srq, i32> {
        command.owns(self.srqs.get(&number).map(|srq| srq.owner))?;
        self.srqs.get_mut(&number).ok_or(EINVAL)
    }

    pub(super) fn modify_srq(&mut self, command: &Command) -> Outcome {
        let request: ib_uverbs_modify_srq = command.shared();
        let srq = self.own_srq(command, request.srq_handle)?;
        let valid = request.attr_mask == IBV_SRQ_LIMIT && request.srq_limit < srq.ring.size;
        command.require(valid, EINVAL, "an SRQ can only be given a limit, within its size")?;
        srq.limit = request.srq_limit;
        Ok(Answer::default())
    }

    pub(super) fn query_srq(&mut self, command: &Command) -> Outcome {
        let srq = self.own_srq(command, command.shared::<ib_uverbs_query_srq>().srq_handle)?;
        let max_sge = (srq.ring.stride / size_of::<mlx5_wqe_data_seg>() - 1) as u32;
        let shared = ib_uverbs_query_srq_resp {
            max_wr: srq.ring.size - 1,
            max_sge,
            srq_limit: srq.limit,
            _reserved: 0,
        };
        Ok(command.answer(&shared, &NOTHING))
    }

    pub(super) fn destroy_srq(&mut self, command: &Command) -> Outcome {
        let number = command.shared::<ib_uverbs_destroy_srq>().srq_handle;
        let Srq { owner, user_handle, events_posted, .. } = *self.own_srq(command, number)?;
        let used = self
            .qps
            .values()
            .any(|qp| matches!(qp.receives, Receives::Shared(srq) if srq == number));
        command.require(!used, EBUSY, "the SRQ is in use")?;
        self.srqs.remove(&number);
        let events_reported = self.withdraw_events(owner, user_handle, events_posted);
        Ok(command.answer(&ib_uverbs_destroy_srq_resp { events_reported }, &NOTHING))
    }
}
