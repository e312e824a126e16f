//! The sliding windows of `-O`: the operations that a side has in flight, oldest first.

use std::collections::VecDeque;

use anyhow::Result;
use ucp::{Call, Fits, Outcome, Scope, Scoped};

use super::runner::Runner;
use super::variant::Variant;

/// Operations that give a `T` and use a buffer `B`.
pub struct Outstanding<'scope, 'env, V: Variant, T, B> {
    runner: &'env Runner<'env, V>,
    scope: &'scope Scope<'scope, 'env, V::Mode>,
    operations: VecDeque<Scoped<'scope, T, B, V::Mode>>,
    window: usize,
}

impl<'scope, 'env, V: Variant, T: Outcome, B: Fits<V::Mode> + 'env>
    Outstanding<'scope, 'env, V, T, B>
{
    pub fn new(runner: &'env Runner<'env, V>, scope: &'scope Scope<'scope, 'env, V::Mode>) -> Self {
        let window = runner.run.test.window;
        Self { runner, scope, operations: VecDeque::with_capacity(window), window }
    }

    pub fn scope(&self) -> &'scope Scope<'scope, 'env, V::Mode> {
        self.scope
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len() >= self.window
    }

    /// Starts an operation whose outcome [`finish_oldest`](Self::finish_oldest) will give.
    #[inline(always)]
    pub fn push(&mut self, call: Call<'_, T, B, V::Mode>) {
        self.operations.push_back(call.start_in(self.scope));
    }

    /// Starts an operation, which takes a place in the window only if it is not complete at once.
    /// When the test verifies it always does, because its place is what names its buffer.
    #[inline(always)]
    pub fn start(&mut self, call: Call<'_, T, B, V::Mode>) -> Result<()> {
        let operation = call.start_in(self.scope);
        if operation.is_complete() && !self.runner.verifies() {
            operation.wait().0?;
        } else {
            self.operations.push_back(operation);
        }
        Ok(())
    }

    /// Waits for the oldest operation, if there is one.
    #[inline(always)]
    pub fn finish_oldest(&mut self) -> Result<Option<T>> {
        match self.operations.pop_front() {
            Some(operation) => self.runner.finish(operation).map(Some),
            None => Ok(None),
        }
    }

    /// Waits for the oldest operation if the window is full.
    #[inline(always)]
    pub fn make_room(&mut self) -> Result<Option<T>> {
        if self.is_full() { self.finish_oldest() } else { Ok(None) }
    }

    pub fn drain(&mut self) -> Result<()> {
        while self.finish_oldest()?.is_some() {}
        Ok(())
    }
}
