//! Telling the user why a peer has no lane on a transport.

use crate::api::{Reach, TransportKind, TransportSet};
use crate::cm::Session;

/// Every transport, with why the session has no lane on it. `ours` are the worker's transports.
pub(crate) fn explain(
    session: &Session,
    ours: TransportSet,
) -> Vec<(&'static str, Option<String>)> {
    let lanes = session.lanes();
    let explain = |number| {
        let why = match TransportKind::of(number).reach {
            _ if lanes.contains(number) => return None,
            _ if !ours.contains(number) => "the settings leave it out, or it did not open",
            Reach::Worker => "it reaches only the worker itself",
            _ if !session.address.transports().contains(number) => "the peer does not offer it",
            _ if session.failure(number).is_some() => {
                return session.failure(number).map(ToString::to_string);
            }
            _ if lanes.reaches(Reach::Worker) => "the peer is the worker itself",
            Reach::Network if lanes.reaches(Reach::Host) => "the peer is on this host",
            Reach::Network if lanes.adapters() != TransportSet(0) => {
                match TransportKind::of(number).needs_adapter {
                    true => "another RDMA transport serves (see UCX_DC_MLX5_MIN_EPS)",
                    false => "RDMA is faster",
                }
            }
            Reach::Host if !lanes.reaches(Reach::Host) => {
                "the peer is on another host, or in another network namespace"
            }
            _ => "it could not be opened between the two processes",
        };
        Some(why.into())
    };
    (0..)
        .zip(&TransportKind::ALL)
        .map(|(number, transport)| (transport.name, explain(number)))
        .collect()
}
