//! The ways in which safe code can walk away from an operation.

use std::mem::forget;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

use ucp::{Call, Outcome, Status, Worker};

use crate::buffers::{panic_on_purpose, panics};

/// The id of an active message whose handler panics.
const BOMB: u16 = 99;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owned {
    Drop,
    DropAfterPoll,
    CancelAndDrop,
    Expire,
    Forget,
    PanicWhileHeld,
    HandlerPanicsInWait,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Borrowed {
    DropHandle,
    ForgetHandle,
    ForgetAndFail,
    ForgetAndPanic,
    PanicInInnerScope,
    HandlerPanicsAtScopeEnd,
    HandlerPanicsInWait,
}

/// Runs `code` with a message on its way whose handler panics, and sees that it has when this returns.
fn with_bomb(worker: &Worker, code: impl FnOnce()) {
    worker.set_am_handler(BOMB, |_| panic_on_purpose());
    let itself = worker.endpoint(&worker.address().unwrap()).unwrap();
    let _sent = itself.am_send(BOMB, &[], "").start();
    assert!(panics(|| {
        code();
        loop {
            worker.progress();
        }
    }));
}

impl Owned {
    pub const ALL: [Self; 7] = [
        Self::Drop,
        Self::DropAfterPoll,
        Self::CancelAndDrop,
        Self::Expire,
        Self::Forget,
        Self::PanicWhileHeld,
        Self::HandlerPanicsInWait,
    ];

    /// Starts the call, progresses `turns` times, and ends it in this way.
    pub fn end<T: Outcome, B: 'static>(self, worker: &Worker, turns: usize, call: Call<'_, T, B>) {
        let mut operation = call.start();
        (0..turns).for_each(|_| _ = worker.progress());
        match self {
            Self::Drop => drop(operation),
            Self::DropAfterPoll => {
                drop(Pin::new(&mut operation).poll(&mut Context::from_waker(Waker::noop())));
            }
            Self::CancelAndDrop => operation.cancel(),
            Self::Expire => drop(operation.wait_until(Instant::now())),
            Self::Forget => forget(operation),
            Self::PanicWhileHeld => assert!(panics(move || {
                let _held = operation;
                panic_on_purpose()
            })),
            Self::HandlerPanicsInWait => with_bomb(worker, || drop(operation.wait())),
        }
    }
}

impl Borrowed {
    pub const ALL: [Self; 7] = [
        Self::DropHandle,
        Self::ForgetHandle,
        Self::ForgetAndFail,
        Self::ForgetAndPanic,
        Self::PanicInInnerScope,
        Self::HandlerPanicsAtScopeEnd,
        Self::HandlerPanicsInWait,
    ];

    /// As [`Owned::end`]. The buffer is the caller's again when this returns.
    pub fn end<T: Outcome, B>(self, worker: &Worker, turns: usize, call: Call<'_, T, B>) {
        if self == Self::HandlerPanicsInWait {
            return with_bomb(worker, || drop(call.wait()));
        }
        let scoped = || {
            worker.scope(|scope| {
                if self == Self::PanicInInnerScope {
                    return worker.scope(|_inner| {
                        forget(call.start_in(scope));
                        panic_on_purpose()
                    });
                }
                let handle = call.start_in(scope);
                if self == Self::DropHandle {
                    drop(handle)
                } else {
                    forget(handle)
                }
                (0..turns).for_each(|_| _ = worker.progress());
                match self {
                    Self::ForgetAndFail => Err(Status::NoProgress.into()),
                    Self::ForgetAndPanic => panic_on_purpose(),
                    _ => Ok(()),
                }
            })
        };
        match self {
            Self::DropHandle | Self::ForgetHandle => scoped().unwrap(),
            Self::ForgetAndFail => assert_eq!(scoped().unwrap_err().status(), Status::NoProgress),
            Self::HandlerPanicsAtScopeEnd => with_bomb(worker, || drop(scoped())),
            _ => assert!(panics(|| drop(scoped()))),
        }
    }
}
