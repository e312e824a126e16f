//! Calls from one process of the test binary to another: a function, its argument and its result.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::poll::{PollFd, PollFlags, poll};

use super::Node;

/// A value that can cross to the other process.
pub trait Wire: Sized {
    fn put(&self, bytes: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Self;

    fn to_wire(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }
}

impl Wire for () {
    fn put(&self, _: &mut Vec<u8>) {}
    fn take(_: &mut &[u8]) {}
}

impl Wire for u64 {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Self {
        Self::from_le_bytes(bytes.split_off(..8).unwrap().try_into().unwrap())
    }
}

impl Wire for Vec<u8> {
    fn put(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).put(bytes);
        bytes.extend(self);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        let len = u64::take(bytes) as usize;
        bytes.split_off(..len).unwrap().to_vec()
    }
}

impl Wire for uct::Address {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.as_bytes().to_vec().put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        Self::from_bytes(&Vec::take(bytes)).unwrap()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.put(bytes);
        self.1.put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        (A::take(bytes), B::take(bytes))
    }
}

pub type Task<A, R> = fn(&mut Node, A) -> R;
type Runner = fn(&mut Node, &mut &[u8]) -> Vec<u8>;

/// The two processes load the binary at different places, so functions are named by their distance
/// from this.
static ORIGIN: u8 = 0;

fn name_of(function: *const ()) -> u64 {
    function.addr().wrapping_sub((&raw const ORIGIN).addr()) as u64
}

fn function_named(name: u64) -> *const () {
    std::ptr::with_exposed_provenance((&raw const ORIGIN).addr().wrapping_add(name as usize))
}

pub fn encode_call<A: Wire, R: Wire>(argument: A, task: Task<A, R>) -> Vec<u8> {
    let runner: Runner = |node, call| {
        // SAFETY: this runner was sent with a task of its own types, from the same binary.
        let task: Task<A, R> = unsafe { std::mem::transmute(function_named(u64::take(call))) };
        task(node, A::take(call)).to_wire()
    };
    (name_of(runner as *const ()), (name_of(task as *const ()), argument)).to_wire()
}

pub fn run_call(node: &mut Node, mut call: &[u8]) -> Vec<u8> {
    // SAFETY: calls come only from `encode_call` in the same binary.
    let runner: Runner = unsafe { std::mem::transmute(function_named(u64::take(&mut call))) };
    runner(node, &mut call)
}

/// The socket between the two processes.
pub struct Line(pub UnixStream);

impl Line {
    pub fn send(&mut self, bytes: Vec<u8>) {
        self.0.write_all(&bytes.to_wire()).unwrap();
    }

    pub fn is_ready(&self) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1)
    }

    /// `None` if the other process is gone.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        let mut len = [0; 8];
        self.0.read_exact(&mut len).ok()?;
        let mut bytes = vec![0; u64::from_le_bytes(len) as usize];
        self.0.read_exact(&mut bytes).ok().map(|()| bytes)
    }
}
