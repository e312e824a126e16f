//! Tries whether each of two hosts can dial the other. Traffic does not show that, since one connection
//! serves both directions, and a job fails only when the wrong side sends first.

use std::time::{Duration, Instant};

use ucp::{Address, Config, Context, Result};

use super::findings::{Area, Findings};
use super::side::Side;
use super::traffic::finish;

/// Returns whether this side must wait to be dialed. Fails only if the other doctor is lost. What
/// stops both directions is left to the trial of each transport.
pub fn check(
    side: &mut Side,
    config: &Config,
    patience: Duration,
    findings: &mut Findings,
) -> Result<bool> {
    // Each direction has its own pair of workers.
    let open = || {
        let context = Context::with_config(config.clone().set("TLS", "\\tcp")?)?;
        let (caller, callee) = (context.worker()?, context.worker()?);
        callee.address().map(|address| (caller, callee, address))
    };
    let opened = open().ok();
    let ours = opened.as_ref().map(|(_, _, address)| address.as_bytes().to_vec());
    let (Some((caller, callee, _)), Some(theirs)) = (opened, side.exchange(&ours, || {})?) else {
        return Ok(false);
    };
    let dial = || {
        let endpoint = caller.endpoint(&Address::from_bytes(&theirs)?)?;
        finish(endpoint.send(0, "").start(), "the attempt", Instant::now() + patience)
    };
    let ours = dial().err().map(|error| error.to_string());
    let theirs = side.exchange(&ours, || _ = callee.progress())?;
    let (caller, callee, why) = match (&ours, &theirs) {
        (Some(why), None) => ("this host", "the peer", why),
        (None, Some(why)) => ("the peer", "this host", why),
        _ => return Ok(false),
    };
    let text =
        format!("{caller} cannot dial {callee}, so a job fails if {caller} sends first: {why}");
    let remedy = format!(
        "let the ports of UCX_TCP_PORT_RANGE through to {callee}; a client behind address \
         translation must use its endpoint first"
    );
    findings.warning(Area::Peer, text, remedy);
    Ok(ours.is_some())
}
