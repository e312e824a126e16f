//! The worker's handle to its [`Transmitter`], which its interface and its endpoints share.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use ucs::sync::Owner;

use super::contact::{Contact, Fact};
use super::lane::Lane;
use super::transmitter::Transmitter;
use super::tx_context::TxContexts;
use crate::tcp;
use crate::verbs::queues::Backend;

const SPIN: Duration = Duration::from_micros(50);

pub(super) struct TransmitterHandle<B: Backend> {
    pub transmitter: RefCell<Owner<Transmitter<B>>>,
    /// The TCP lanes that have taken over, by connection index, until their endpoints fetch them.
    pub fallbacks: RefCell<HashMap<usize, tcp::Endpoint>>,
}

impl<B: Backend> TransmitterHandle<B> {
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Transmitter<B>) -> T) -> T {
        action(&mut self.transmitter.borrow_mut().lock())
    }

    /// Like `with`, but returns `None` while the transmitter is borrowed to pack a message.
    #[inline(always)]
    pub fn try_with<T>(&self, action: impl FnOnce(&mut Transmitter<B>) -> T) -> Option<T> {
        Some(action(&mut self.transmitter.try_borrow_mut().ok()?.lock()))
    }

    /// Progresses only the sending side until `verdict` returns a value for the lane, and returns
    /// that value. Returns false if the lane ends first, or makes no progress for `patience`.
    /// `meanwhile` runs between attempts, with the transmitter unlocked.
    pub fn wait(
        &self,
        (contact, patience): (&Contact<B>, Duration),
        mut verdict: impl FnMut(&mut Lane<B>, &mut TxContexts<B>) -> Option<bool>,
        mut meanwhile: impl FnMut(),
    ) -> bool {
        let (mut odometer, mut since) = (None, Instant::now());
        loop {
            let step = self.with(|transmitter| {
                while transmitter.reap() > 0 {}
                transmitter.begin_round();
                transmitter.end_standstills();
                transmitter.pump();
                transmitter.with(contact.conn_index.number(), |lane, tx_contexts| {
                    lane.pump(tx_contexts);
                    (verdict(lane, tx_contexts), lane.pump(tx_contexts), lane.odometer())
                })
            });
            meanwhile();
            match step {
                Some((Some(verdict), ..)) => return verdict,
                None => return false,
                Some(_) if contact.is(Fact::Gone) => return false,
                Some((.., reading)) if odometer != Some(reading) => {
                    (odometer, since) = (Some(reading), Instant::now())
                }
                Some(_) if since.elapsed() > patience => return false,
                Some(_) if since.elapsed() > SPIN => std::thread::sleep(SPIN),
                Some(_) => std::hint::spin_loop(),
            }
        }
    }
}
