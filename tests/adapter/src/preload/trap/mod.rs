//! Sees each store to a doorbell page, as the adapter on the bus does.
//!
//! The pages have no rights. The handler of the fault decodes the store, passes it on, and resumes after it.
//! Polling the pages would lose a ring under the next one, and could not tell the order or width of stores.

mod register;
mod signals;
mod store;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::abi::MLX5_CQ_DOORBELL;
use crate::device::{Device, lock, table};
use crate::wire::{Header, Kind};
use register::Register;

const PAGE: usize = 4096;
/// Where a page's send registers start.
const REGISTERS: usize = 0x800;

/// The doorbell pages, by address.
pub type Pages = BTreeMap<usize, Arc<Page>>;

pub struct Page {
    pub device: Arc<Device>,
    /// Its offset in the device file, by which the adapter knows it.
    offset: u64,
    registers: [Mutex<Register>; (PAGE - REGISTERS) / register::SIZE],
}

/// Traps the stores to the page at `address`.
pub fn watch(address: usize, device: Arc<Device>, offset: u64) {
    let mut table = table();
    store::prepare();
    signals::install();
    table.pages.insert(address, Arc::new(Page { device, offset, registers: Default::default() }));
}

/// Carries out the access to `address` that faulted, if it is to a doorbell page.
///
/// The fault comes from the caller's own store, so it never interrupts a holder of the locks here.
fn emulate(address: usize, context: &mut libc::ucontext_t) -> bool {
    let Some(page) = table().pages.get(&(address & !(PAGE - 1))).cloned() else { return false };
    let mut bytes = [0; store::WIDEST];
    // SAFETY: the kernel made the context, for a fault on data.
    let stored = unsafe { store::step(context, &mut bytes) };
    if let Err(what) = stored.and_then(|width| page.store(address % PAGE, &bytes[..width])) {
        page.send(Kind::Irregular, 0, what.as_bytes());
    }
    true
}

impl Page {
    fn store(&self, offset: usize, bytes: &[u8]) -> Result<(), &'static str> {
        let word = |bytes: &[u8]| u32::from_be_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]);
        if bytes.len() < 8 || !offset.is_multiple_of(bytes.len()) {
            return Err("a store that is not aligned, or is narrower than 8 bytes");
        }
        if (offset, bytes.len()) == (MLX5_CQ_DOORBELL, 8) {
            self.send(Kind::Arm, self.device.record(word(bytes)), bytes);
            return Ok(());
        }
        let offset = offset.checked_sub(REGISTERS).ok_or("a store outside the registers")?;
        let mut register = lock(&self.registers[offset / register::SIZE]);
        if let Some((kind, bytes)) = register.store(offset % register::SIZE, bytes)? {
            self.send(kind, self.device.record(word(bytes) >> 8), bytes);
        }
        Ok(())
    }

    fn send(&self, kind: Kind, value: u32, body: &[u8]) {
        // A store to an adapter that is gone is lost.
        _ = self.device.send(Header { kind, value, page: self.offset }, body);
    }
}
