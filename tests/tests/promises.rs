//! What releases keep, and the listings in `api/` cannot show. It is checked as this compiles.

use ucp::{
    ActiveMessage, Completion, ConnectionRequest, Deadline, Endpoint, Listener, Message, Multi,
    Operation, Serialized, StreamData, Worker,
};

const _: () = assert!(ucp::EXACT == u64::MAX && ucp::ANY == 0);
const _: () = assert!(ucp::MAX_AM_HEADER >= 8192 && ucp::MAX_TRY_SEND >= 8192);

const fn is_send<T: Send>() {}
const fn is_sync<T: Sync>() {}

macro_rules! moves_between_threads {
    ($($mode:ty),*) => {$(
        const _: () = {
            is_send::<(Worker<$mode>, Endpoint<$mode>, Listener<$mode>, ConnectionRequest<$mode>)>();
            is_send::<(Message<$mode>, ActiveMessage<$mode>, StreamData<$mode>)>();
            is_send::<(Operation<(), Vec<u8>, $mode>, Deadline<(), Vec<u8>, $mode>)>();
            is_send::<Completion<u64, $mode>>();
        };

        const _: fn(Worker<$mode>, Listener<$mode>) = |worker, mut listener| {
            tokio::spawn(worker.spin());
            worker.drive().into_iter().for_each(|driver| _ = tokio::spawn(driver));
            tokio::spawn(async move { listener.next().await });
        };
    )*};
}

moves_between_threads!(Serialized, Multi);

const _: () = is_sync::<(Worker<Multi>, Endpoint<Multi>, Listener<Multi>)>();
