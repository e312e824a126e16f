//! Tests that run the program itself. All their sockets are on the loopback device.

mod command;
mod rig;
mod sides;
mod ucp;
mod uct;
