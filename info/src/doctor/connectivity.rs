//! Checks whether each of two hosts can connect to the other. Traffic does not show that, since one
//! connection serves both directions, and a job fails only when the wrong side sends first.

use std::time::{Duration, Instant};

use ucp::{Address, Config, Context, Result};

use super::findings::{Area, Findings};
use super::side::Side;
use super::traffic::finish;

/// Returns whether this side must wait for the peer to connect. Fails only if the other doctor is
/// lost. A fault in both directions is left to the test of each transport.
pub fn check(
    side: &mut Side,
    config: &Config,
    timeout: Duration,
    findings: &mut Findings,
) -> Result<bool> {
    // Each direction has its own pair of workers.
    let open = || {
        let context = Context::with_config(config.clone().set("TLS", "\\tcp")?)?;
        let (client, server) = (context.worker()?, context.worker()?);
        server.address().map(|address| (client, server, address))
    };
    let opened = open().ok();
    let ours = opened.as_ref().map(|(_, _, address)| address.as_bytes().to_vec());
    let (Some((client, server, _)), Some(theirs)) = (opened, side.exchange(&ours, || {})?) else {
        return Ok(false);
    };
    let connect = || {
        let endpoint = client.endpoint(&Address::from_bytes(&theirs)?)?;
        finish(endpoint.send(0, "").start(), "the attempt", Instant::now() + timeout)
    };
    let ours = connect().err().map(|error| error.to_string());
    let theirs = side.exchange(&ours, || _ = server.progress())?;
    let (client, server, why) = match (&ours, &theirs) {
        (Some(why), None) => ("this host", "the peer", why),
        (None, Some(why)) => ("the peer", "this host", why),
        _ => return Ok(false),
    };
    let text =
        format!("{client} cannot dial {server}, so a job fails if {client} sends first: {why}");
    let remedy = format!(
        "let the ports of UCX_TCP_PORT_RANGE through to {server}; a client behind address \
         translation must use its endpoint first"
    );
    findings.warning(Area::Peer, text, remedy);
    Ok(ours.is_some())
}
