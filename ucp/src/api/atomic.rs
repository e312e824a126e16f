//! The operands of atomic operations.

use uct::{Atomic, Width};

use super::Outcome;

/// What an atomic operation does to its word.
/// [`Endpoint::compare_swap`](crate::Endpoint::compare_swap) is the one with two operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds the operand, wrapping around.
    Add,
    /// Stores the operand.
    Swap,
    /// Bitwise and with the operand.
    And,
    /// Bitwise or with the operand.
    Or,
    /// Bitwise exclusive or with the operand.
    Xor,
}

impl AtomicOp {
    #[inline(always)]
    pub(super) fn with<W: Word>(self, operand: W) -> Atomic {
        let op = match self {
            Self::Add => uct::AtomicOp::Add,
            Self::Swap => uct::AtomicOp::Swap,
            Self::And => uct::AtomicOp::And,
            Self::Or => uct::AtomicOp::Or,
            Self::Xor => uct::AtomicOp::Xor,
        };
        Atomic::new(op, W::WIDTH, operand.into(), 0)
    }
}

/// A word that atomics work on: `u32` or `u64`.
pub trait Word: Outcome + Into<u64> + Copy {
    #[doc(hidden)]
    const WIDTH: Width;
}

impl Word for u32 {
    const WIDTH: Width = Width::U32;
}

impl Word for u64 {
    const WIDTH: Width = Width::U64;
}
