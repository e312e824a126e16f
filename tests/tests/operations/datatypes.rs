//! Contiguous, scattered and generic buffers, in every mix and for every operation.

use rucx_tests::{check, jobs, pattern};
use ucp::{Access, EXACT, Generic, Pack, Status, Unpack, Vectored};

use crate::buffer::{Buffer, SHAPES};
use crate::support::{KINDS, Side, linger, status};

const SIZES: [usize; 5] = [0, 1, 100, 30_000, 600_000];

/// Goes wrong once it is past half of its length.
struct Faulty {
    len: usize,
    panics: bool,
}

impl Faulty {
    fn all() -> impl Iterator<Item = Self> {
        SIZES[1..].iter().flat_map(|&len| [false, true].map(|panics| Self { len, panics }))
    }

    fn fails_at(&self, end: usize) -> bool {
        if end > self.len / 2 && self.panics {
            std::panic::resume_unwind(Box::new("as planned"));
        }
        end > self.len / 2
    }
}

impl Pack for Faulty {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, target: &mut [u8]) -> ucp::Result<usize> {
        match self.fails_at(offset + target.len()) {
            true if self.len == SIZES[2] || self.len == SIZES[4] => {
                Err(Status::InvalidParam.into())
            }
            true => Ok(0),
            false => Ok(target.len()),
        }
    }
}

impl Unpack for Faulty {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucp::Result<()> {
        if self.fails_at(offset + bytes.len()) { Err(Status::InvalidParam.into()) } else { Ok(()) }
    }
}

fn assert_received<T>(len: usize, (result, room): (ucp::Result<T>, Buffer)) {
    result.unwrap();
    assert!(room.into_bytes() == pattern(len as u64, len));
}

jobs! {
    fn any_source_goes_into_any_sink(rank, ranks = 2) on [shm, shm_without_cma, tcp] {
        let side @ Side { endpoint, worker, .. } = &Side::new(rank);
        let inbox = side.inbox(0);
        let regions = KINDS.map(|kind| side.regions(kind, SIZES[4], Access::ReadWrite));
        for (source, sink) in
            SHAPES.into_iter().flat_map(|source| SHAPES.map(|sink| (source, sink)))
        {
            for len in SIZES {
                let data = || source.of(pattern(len as u64, len));
                let sends = [
                    endpoint.send(0, data()).start(),
                    endpoint.send_sync(0, data()).start(),
                    endpoint.am_send(0, b"header", data()).start(),
                    endpoint.stream_send(data()).start(),
                ];
                assert_received(len, worker.recv(0, EXACT, sink.room(len)).start().wait());
                assert_received(len, worker.recv(0, EXACT, sink.room(len)).start().wait());
                assert_received(len, inbox.next().recv(sink.room(len)).start().wait());
                assert_received(len, endpoint.stream_recv_all(sink.room(len)).start().wait());
                sends.into_iter().for_each(|send| send.wait().0.unwrap());
                for (_, key) in &regions {
                    endpoint.put(data(), key.address(), key).wait().and(worker.fence()).unwrap();
                    assert_received(
                        len,
                        endpoint.get(sink.room(len), key.address(), key).start().wait(),
                    );
                }
            }
        }
        side.meet();
    }

    fn a_list_of_no_parts_is_an_empty_buffer(rank, ranks = 2) on [shm] {
        let Side { endpoint, worker, .. } = &Side::new(rank);
        let nothing = || Vectored::<Vec<u8>>::new([]);
        endpoint.send(0, nothing()).wait().unwrap();
        assert_eq!(worker.recv(0, EXACT, nothing()).wait().unwrap().len, 0);
    }

    fn a_pack_that_goes_wrong_fails_its_send_and_delivers_nothing(rank, ranks = 2) on [shm, tcp] {
        let side @ Side { endpoint, worker, .. } = &Side::new(rank);
        let inbox = side.inbox(0);
        let regions = KINDS.map(|kind| side.regions(kind, SIZES[4], Access::Write));
        for Faulty { len, panics } in Faulty::all() {
            let faulty = || Generic::new(Faulty { len, panics });
            // A send that fails part of the way breaks its stream.
            let stream = rank.endpoints(worker).swap_remove(1 - rank.index);
            if side.is_first {
                let mut results = vec![
                    endpoint.send(0, faulty()).wait(),
                    endpoint.send_sync(0, faulty()).wait(),
                    endpoint.am_send(0, &[], faulty()).wait(),
                    stream.stream_send(faulty()).wait(),
                ];
                for (_, key) in &regions {
                    results.push(endpoint.put(faulty(), key.address(), key).wait());
                    results.push(endpoint.put_notify(faulty(), key.address(), key, 0).wait());
                }
                assert_eq!(
                    results.into_iter().map(status).collect::<Vec<_>>(),
                    [Status::InvalidParam; 8]
                );
                assert_eq!(status(endpoint.flush().wait()), Status::InvalidParam);
                endpoint.send(1, pattern(1, len)).wait().and(endpoint.flush().wait()).unwrap();
            } else {
                // A message that is matched before it breaks off fails its receive.
                let last = worker.recv(1, EXACT, vec![0; len]).start();
                while !last.is_complete() {
                    worker.progress();
                    if let Some(message) = worker.take_message(0, EXACT) {
                        assert_eq!(
                            status(message.recv(vec![0; len]).wait()),
                            Status::Canceled,
                            "{len}"
                        );
                    }
                    if !inbox.is_empty() {
                        assert_eq!(
                            status(inbox.next().recv(vec![0; len]).wait()),
                            Status::Canceled
                        );
                    }
                }
                check(1, &last.wait().1);
            }
            side.meet();
        }
        linger(worker);
        assert!(worker.probe(0, EXACT).is_none() && inbox.is_empty());
    }

    fn an_unpack_that_goes_wrong_fails_only_its_receive(rank, ranks = 2) on [shm, tcp] {
        let side @ Side { endpoint, worker, .. } = &Side::new(rank);
        let inbox = side.inbox(0);
        let regions = KINDS.map(|kind| side.regions(kind, SIZES[4], Access::Read));
        for Faulty { len, panics } in Faulty::all() {
            let (faulty, data) = (|| Generic::new(Faulty { len, panics }), || pattern(1, len));
            let sends = [
                endpoint.send(0, data()).start(),
                endpoint.am_send(0, &[], data()).start(),
                endpoint.stream_send(data()).start(),
            ];
            let mut outcomes = vec![
                status(worker.recv(0, EXACT, faulty()).wait()),
                status(inbox.next().recv(faulty()).wait()),
                status(endpoint.stream_recv_all(faulty()).wait()),
            ];
            let get =
                |(_, key): &(_, ucp::RemoteKey)| endpoint.get(faulty(), key.address(), key).wait();
            outcomes.extend(regions.iter().map(get).map(status));
            assert_eq!(outcomes, [Status::InvalidParam; 5]);
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        }
        side.meet();
    }
}
