//! Sees each store to a doorbell page, as the adapter on the bus does.
//!
//! The pages lie past the end of their file. The handler of the fault decodes the store, passes it on,
//! and resumes after it.
//! Polling the pages would lose a ring under the next one, and could not tell the order or width of stores.

mod register;
mod signals;
mod store;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use nix::unistd::Pid;

use crate::abi::MLX5_CQ_DOORBELL;
use crate::device::{Device, lock, table};
use crate::wire::{Header, Kind};
use register::Register;

const PAGE: usize = 4096;
/// Where a page's send registers start.
const REGISTERS: usize = 0x800;

/// The doorbell pages that have been stored to, by address.
pub type Pages = BTreeMap<usize, Arc<Page>>;

pub struct Page {
    pub device: Arc<Device>,
    /// Its offset in the device file, by which the adapter knows it.
    offset: u64,
    registers: [Mutex<Register>; (PAGE - REGISTERS) / register::SIZE],
}

/// Makes sure that stores to doorbell pages are trapped.
pub fn install() {
    let _one_at_a_time = table();
    store::prepare();
    signals::install();
}

/// The inode of the file that is mapped at `address`, and the offset in it.
fn mapped_at(address: usize) -> Option<(u64, u64)> {
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let maps = std::fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().filter(|line| line.contains("/memfd:")).find_map(
        |line| {
            let [range, _, offset, _, inode, ..] = Vec::from_iter(line.split(' '))[..] else {
                return None;
            };
            let (start, end) = range.split_once('-')?;
            let within = (address as u64).checked_sub(hex(start)?)?;
            ((address as u64) < hex(end)?).then_some((inode.parse().ok()?, hex(offset)? + within))
        },
    )
}

fn page_at(address: usize) -> Option<Arc<Page>> {
    let known = table().pages.get(&address).cloned();
    let page = known.or_else(|| {
        let (inode, offset) = mapped_at(address)?;
        let mut table = table();
        let device =
            table.devices.values().find(|device| device.inode.load(Relaxed) == inode)?.clone();
        let page = Arc::new(Page { device, offset, registers: Default::default() });
        Some(table.pages.entry(address).or_insert(page).clone())
    });
    page.filter(|page| page.device.opener == Pid::this())
}

/// Carries out the access to `address` that faulted, if it is to a doorbell page.
///
/// The fault comes from the caller's own store, so it never interrupts a holder of the locks here.
fn emulate(address: usize, context: &mut libc::ucontext_t) -> bool {
    let Some(page) = page_at(address & !(PAGE - 1)) else { return false };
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
