//! Connections by socket address.

use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};
use ucs::Status;
use uct::{Address, ConnectionRequest, Listener};

use crate::rig::{Node, Rig};

const CLIENT_ID: u64 = 77;

fn listen(node: &mut Node) -> Listener {
    node.worker.listen((node.transport.ip(), 0).into()).unwrap()
}

fn call(node: &mut Node, port: u64) -> u64 {
    node.worker.call((node.transport.ip(), port as u16).into(), None, CLIENT_ID).unwrap()
}

fn answer(node: &mut Node, call: u64) -> ucs::Result<Address> {
    node.until(|node| !node.inbox.answers.is_empty());
    let (number, answer) = node.inbox.answers.remove(0);
    assert_eq!(number, call);
    answer
}

fn request(rig: &mut Rig, listener: &Listener) -> ConnectionRequest {
    let call = rig.far(listener.local_addr().port().into(), call);
    rig.near.until(|near| !near.inbox.requests.is_empty());
    let request = rig.near.inbox.requests.remove(0);
    assert_eq!((request.listener, request.to), (listener.id(), listener.local_addr()));
    assert_eq!((request.call, request.client_id), (call, CLIENT_ID));
    assert_eq!((request.from.ip(), &request.address), (request.to.ip(), &rig.far_address()));
    request
}

fn accept(rig: &mut Rig, listener: &Listener) {
    let request = request(rig, listener);
    let (call, address) = (request.call, rig.near.worker.address().unwrap());
    rig.near.worker.accept(request).unwrap();
    rig.far((call, address), |far, (call, server)| {
        assert_eq!(answer(far, call).unwrap(), server);
        far.worker.connect(&server).unwrap();
        far.await_connections(1);
    });
    rig.near.await_connections(1);
    rig.exchange();
}

pub fn an_accepted_client_is_connected(rig: &mut Rig) {
    for _ in 0..12 {
        rig.renew(false);
        let listener = listen(&mut rig.near);
        accept(rig, &listener);
        drop(listener);
        rig.exchange();
    }
}

pub fn a_rejected_client_is_told_and_may_call_again(rig: &mut Rig) {
    let listener = listen(&mut rig.near);
    let call = request(rig, &listener).call;
    rig.far(call, |far, call| {
        assert_eq!(answer(far, call).unwrap_err().status(), Status::Rejected);
        assert!(far.inbox.connections.is_empty());
    });
    accept(rig, &listener);
}

pub fn a_port_can_be_bound_again_at_once_but_not_twice(rig: &mut Rig) {
    let listener = listen(&mut rig.near);
    let at = listener.local_addr();
    assert_eq!(rig.near.worker.listen(at).unwrap_err().status(), Status::Busy);
    accept(rig, &listener);
    // Bound but not listening, this keeps other tests from being given the port in between.
    let holder = Socket::new(Domain::for_address(at), Type::STREAM, None).unwrap();
    holder.set_reuse_address(true).unwrap();
    drop(listener);
    holder.bind(&at.into()).unwrap();
    rig.renew(false);
    let listener = rig.near.worker.listen(at).unwrap();
    accept(rig, &listener);
}

pub fn a_call_to_a_port_without_a_listener_is_refused(rig: &mut Rig) {
    let at = SocketAddr::from((rig.near.transport.ip(), 0));
    let deaf = Socket::new(Domain::for_address(at), Type::STREAM, None).unwrap();
    deaf.bind(&at.into()).unwrap();
    let port = deaf.local_addr().unwrap().as_socket().unwrap().port();
    let call = call(&mut rig.near, port.into());
    assert_eq!(answer(&mut rig.near, call).unwrap_err().status(), Status::Unreachable);
}
