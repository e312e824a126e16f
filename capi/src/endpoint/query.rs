//! What an endpoint is, and what it uses.

use std::ffi::c_char;
use std::mem::offset_of;
use std::time::{Duration, Instant};

use ucp::inspect::Description;
use ucp::raw;
use ucs::{Error, Result, Status};

use crate::abi::ucp_ep_attr_field::*;
use crate::abi::*;
use crate::ffi::{self, Object, present, status_of};
use crate::object::endpoint::Endpoint;
use crate::object::handles::EndpointData;

/// How long a query waits for the connection. A listener's answer may take for ever.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Connects, without running callbacks, and describes the connection.
fn describe(endpoint: Endpoint<'_>) -> Result<Description> {
    let (Endpoint { worker, key }, deadline) = (endpoint, Instant::now() + CONNECT_TIMEOUT);
    let (_lock, mut outcome) = (worker.lock(), None);
    let is_done = || {
        outcome = raw::describe(&worker.raw, key).transpose();
        outcome.is_some()
    };
    let progress = || raw::progress_without_callbacks(&worker.raw);
    raw::wait_until(Some(deadline), is_done, progress, |_, _| {
        std::thread::sleep(Duration::from_micros(20));
        true
    });
    let why = "the endpoint is not connected yet";
    outcome.unwrap_or_else(|| Err(Error::new(Status::NotConnected, why)))
}

/// # Safety
/// `list.entries` is null, or has room for `num_entries` entries of `entry_size` bytes.
unsafe fn list_transports(endpoint: Endpoint<'_>, list: &mut ucp_transports) -> Result<()> {
    present(list.entries, "array of transports")?;
    let (transports, context) = (describe(endpoint)?.transports, &endpoint.worker.context);
    let names = transports.into_iter().filter_map(|transport| context.names(transport));
    let room = std::mem::take(&mut list.num_entries);
    for (transport, devices) in names.take(room as usize) {
        let entry = list.entries.wrapping_byte_add(list.num_entries as usize * list.entry_size);
        for (offset, name) in [
            (offset_of!(ucp_transport_entry, transport_name), transport),
            (offset_of!(ucp_transport_entry, device_name), devices),
        ] {
            if offset + size_of_val(&name.as_ptr()) <= list.entry_size {
                // SAFETY: the caller's entry is long enough to have this field.
                unsafe {
                    entry.byte_add(offset).cast::<*const c_char>().write_unaligned(name.as_ptr())
                };
            }
        }
        list.num_entries += 1;
    }
    Ok(())
}

/// Says what an endpoint is. A socket address that it does not have gives `UCS_ERR_NOT_CONNECTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> Status {
    // SAFETY: `ep` is null or from a live worker, and `attr` is null or has the fields that its
    // mask names.
    status_of(|| unsafe {
        let endpoint = Endpoint::of(ep)?;
        present(attr, "query")?;
        let _lock = endpoint.worker.lock();
        let sockets =
            raw::socket_addresses(&endpoint.worker.raw, endpoint.key).ok_or(Status::NotConnected);
        answer!(attr.name if UCP_EP_ATTR_FIELD_NAME => EndpointData::of(ep)?.name.get().or_address(ep));
        answer!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => EndpointData::of(ep)?.user_data.get());
        answer!(attr.local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => ffi::socket_storage(sockets?.0));
        answer!(attr.remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => ffi::socket_storage(sockets?.1));
        if has!((*attr).field_mask, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            list_transports(endpoint, &mut (*attr).transports)?;
        }
        Ok(())
    })
}

/// Connects an endpoint, and prints its transports and its protocol for each size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut libc::FILE) {
    // SAFETY: `ep` is null or from a live worker, and `stream` is null or open.
    unsafe {
        let Ok(endpoint) = Endpoint::of(ep) else { return };
        let text =
            describe(endpoint).map_or_else(|error| error.to_string(), |found| found.to_string());
        ffi::print_comment(stream, format_args!("\nUCP endpoint\n\n{text}\n\n"));
    }
}

/// Connects an endpoint, and says how long the cost model expects a message to take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> Status {
    use ucp_ep_perf_attr_field::*;
    use ucp_ep_perf_param_field::*;
    // SAFETY: `ep` is null or from a live worker, and `param` and `attr` are null or have the
    // fields that their masks name.
    status_of(|| unsafe {
        let endpoint = Endpoint::of(ep)?;
        present(param, "parameter block").and(present(attr, "query"))?;
        let size = given!(param.message_size if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let size = size.ok_or_else(|| ffi::invalid("an estimate needs a message size"))?;
        let rows = describe(endpoint)?.contiguous;
        let row = rows.iter().find(|row| row.sizes.contains(&size)).ok_or(Status::NoElem)?;
        let nanos = row.fixed_nanos + row.nanos_per_byte * size as f64;
        answer!(attr.estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => nanos / 1e9);
        Ok(())
    })
}
