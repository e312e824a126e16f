//! Taking the messages that the worker holds, and giving them back.

use std::rc::Rc;

use slotmap::Key;
use ucs::{Result, Status};

use super::worker::Worker;
use crate::core::{EndpointKey, Pin, SenderWaitsFor};
use crate::engine::Message;
use crate::proto::{stream, tag};

/// The tag and the length of the oldest unexpected message that matches.
pub fn probe(worker: &Worker, tag: u64, mask: u64) -> Option<(u64, usize)> {
    let state = &mut worker.engine().ok()?.core.state;
    let found = state.matcher.peek(tag, mask);
    state.backpressure.has_probed |= found.is_none();
    found
}

/// Takes the oldest unexpected message that matches, so that no other receive can.
///
/// # Safety
/// The message is not used after this worker is dropped.
pub unsafe fn take_message(worker: &Worker, tag: u64, mask: u64) -> Option<Message> {
    let state = &mut worker.engine().ok()?.core.state;
    let found = state.matcher.take(tag, mask);
    state.backpressure.has_probed |= found.is_none();
    found.map(Message)
}

/// Takes the next bytes of an endpoint's stream, if there are any and no receive waits for them.
///
/// # Safety
/// The message is not used after this worker is dropped.
pub unsafe fn take_stream_data(worker: &Worker, endpoint: EndpointKey) -> Result<Option<Message>> {
    let mut engine = worker.engine()?;
    let piece = stream::take_piece(&mut engine.core, endpoint);
    if engine.core.state.has_work {
        engine.notify_sleepers();
    }
    Ok(piece?.map(Message))
}

/// The next endpoint whose stream has come to hold data since it was last reported.
pub fn next_readable(worker: &Worker) -> Option<EndpointKey> {
    stream::next_readable(&mut worker.engine().ok()?.core)
}

/// Frees a message. If its sender waits, it is told that the message was delivered.
///
/// # Safety
/// The message came from this worker.
#[inline]
pub unsafe fn drop_message(worker: &Worker, message: Message) {
    // Most messages are eager, and hold no reply endpoint.
    if matches!(message.0.sender, SenderWaitsFor::Nothing)
        && message.0.reply.is_null()
        && let Ok(mut engine) = worker.engine.try_borrow_mut()
    {
        engine.core.state.discard(message.0);
        return engine.notify_sleepers();
    }
    // SAFETY: the message came from this worker, as this function requires.
    unsafe { refuse_message(worker, message, Status::Ok) }
}

/// Frees a message. If its sender waits, its send ends with `status`.
///
/// # Safety
/// The message came from this worker.
#[inline(never)]
pub unsafe fn refuse_message(worker: &Worker, message: Message, status: Status) {
    worker.eventually(move |engine| tag::drop_held(&mut engine.core, message.0, status));
}

/// Ends what [`Message::pin`] began.
///
/// # Safety
/// The message came from this worker, and was not pinned already.
#[inline]
pub unsafe fn unpin(worker: &Worker, pin: Pin) {
    worker.eventually(move |engine| engine.core.state.store.unpin(pin));
}

/// Sets or removes the handler of the active messages with this id.
///
/// # Safety
/// The handler does not use a message after this worker is dropped.
pub unsafe fn set_am_handler(worker: &Worker, id: u16, handler: Option<Rc<dyn Fn(Message)>>) {
    let (mut handlers, id) = (worker.handlers.borrow_mut(), usize::from(id));
    if handlers.messages.len() <= id {
        handlers.messages.resize(id + 1, None);
    }
    let old = std::mem::replace(&mut handlers.messages[id], handler);
    // Dropping a handler runs the user's code.
    drop(handlers);
    drop(old);
}

#[inline]
pub(super) fn deliver(worker: &Worker, message: Message) {
    let handler = worker.handlers.borrow().messages.get(message.tag() as usize).cloned().flatten();
    let Some(handler) = handler else {
        ucs::warn!("an active message was dropped: no handler has the id {}", message.tag());
        // SAFETY: the message came from this worker's own queue.
        return unsafe { drop_message(worker, message) };
    };
    handler(message);
}
