//! What the service thread keeps of a pair, in full or while its session is parked.

use crate::cm::command::PairKey;
use crate::cm::message::Epoch;
use crate::cm::pair::Pair;
use crate::cm::redial::Redial;
use crate::cm::route::Route;
use crate::cm::{Goodbye, Network, Repair, Session};

pub(super) struct PairState {
    pub pair: Pair,
    pub session: Option<Session>,
    pub repair: Option<Box<dyn Repair>>,
    pub goodbye: Option<Goodbye>,
    pub redial: Redial,
}

/// All that is kept of a pair while the pair has no control connection. The rest is worked out
/// again from the address.
pub(super) struct Parked {
    pub repair: Box<dyn Repair>,
    pub session: Session,
    /// A route that is known to work, and that the address does not give.
    dialed: Option<Box<Route>>,
    generation: u32,
    /// The index of the known address (see `redial`) among the routes that the address gives.
    known_address: Option<u8>,
    sees_process: bool,
}

impl PairState {
    /// Reduces the state to a `Parked`, or returns it unchanged if that is not possible.
    pub fn park(self: Box<Self>, network: &Network) -> Result<Parked, Box<Self>> {
        let parked = self.pair.parked().and_then(|(epoch, target)| {
            let routes = self.session.as_ref()?.routes(network);
            let dialed = target.routes.iter().find(|route| !routes.contains(route));
            let known_address =
                routes.iter().position(|&route| Some(route) == self.redial.known_address());
            let known_address = known_address.and_then(|place| place.try_into().ok());
            Some((epoch.generation.try_into().ok()?, dialed.copied().map(Box::new), known_address))
        });
        let sees_process = self.redial.sees_process();
        match (parked, *self) {
            (
                Some((generation, dialed, known_address)),
                Self { repair: Some(repair), session: Some(session), .. },
            ) => Ok(Parked { repair, session, dialed, generation, known_address, sees_process }),
            (_, state) => Err(state.into()),
        }
    }
}

impl Parked {
    pub fn unpark(self, key: PairKey, network: &Network) -> PairState {
        let Self { repair, session, dialed, generation, known_address, sees_process } = self;
        let routes = session.routes(network);
        let known_address = known_address.and_then(|place| routes.get(usize::from(place)).copied());
        let redial = Redial::new(session.address.place(), known_address, sees_process);
        let target = redial.target(&session, routes, dialed.map(|route| *route));
        let epoch = Epoch::new(session.agreed, generation.into());
        let pair = Pair::new(key.worker, key.peer).with_parked(epoch, target);
        PairState { pair, session: Some(session), repair: Some(repair), goodbye: None, redial }
    }
}
