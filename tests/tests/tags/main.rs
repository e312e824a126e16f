//! Tagged messages between real processes.

mod sizes;
