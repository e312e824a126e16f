//! Which ports and GIDs a new lane's rails take.
//!
//! The side that speaks first offers a rail on each of its best ports, with the GIDs that it could
//! use there. The other answers each with the port and GID of its own that suit it best.

use std::cmp::Reverse;

use super::station::Station;
use super::terms::{MAX_ENDS, Terms};
use crate::link::Network;
use crate::verbs::queues::Backend;
use crate::verbs::{End, Fit, MAX_RAILS, Port};

/// A port on which to make a rail.
pub(super) struct Choice {
    pub port: Port,
    pub ends: Vec<End>,
    /// The offered rail and end that it answers.
    pub answers: (usize, usize),
}

impl<B: Backend> Station<B> {
    pub fn choose_offer(&self) -> Vec<Choice> {
        let up = || self.ports.iter().filter(|port| !port.is_down());
        let is_like_best = |port: &&Port| {
            up().next().is_some_and(|best| {
                best.is_roce() == port.is_roce() && 2.0 * port.gigabits() > best.gigabits()
            })
        };
        let choice = |port: &Port| {
            let ends = port.gids.iter().take(MAX_ENDS).map(|gid| End::new(port, gid)).collect();
            Choice { port: port.clone(), ends, answers: (0, 0) }
        };
        up().filter(is_like_best).take(self.settings.rails.min(MAX_RAILS)).map(choice).collect()
    }

    pub fn choose_answer(&self, offer: &Terms, network: &Network) -> Vec<Choice> {
        let mut choices: Vec<Choice> = Vec::new();
        for (rail, offered) in offer.rails().iter().enumerate().take(self.settings.rails) {
            let is_free = |port: &&Port| {
                !port.is_down() && choices.iter().all(|taken| taken.port.name != port.name)
            };
            let mut candidates = Vec::new();
            for (their_end, theirs) in offered.ends().iter().enumerate() {
                let source = theirs.route_source();
                for (order, port) in self.ports.iter().filter(is_free).enumerate() {
                    for ours in port.gids.iter().map(|gid| End::new(port, gid)) {
                        let Some(fit) = ours.fit(port, theirs, source, network) else { continue };
                        // Among ports on the peer's subnet the nearest wins, whichever the route names.
                        let rank = (Reverse(fit.min(Fit::SameSubnet)), order, Reverse(fit));
                        let choice = Choice {
                            port: port.clone(),
                            ends: vec![ours],
                            answers: (rail, their_end),
                        };
                        candidates
                            .extend((rail == 0 || fit > Fit::Possible).then_some((rank, choice)));
                    }
                }
            }
            choices.extend(
                candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, choice)| choice),
            );
            if choices.is_empty() {
                break;
            }
        }
        choices
    }
}
