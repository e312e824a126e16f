//! More peers for the near node, in its own process. They progress only when they are told to.

use ucs::Status;
use uct::{Context, Endpoint, Pace};

use super::{Node, Tally, pattern};

pub struct Member {
    pub node: Node,
    /// The token of the hub's connection to it, and what the hub has sent on that.
    pub token: usize,
    pub sent: Tally,
}

impl Member {
    /// Connects the hub to that many new workers, whose queues are short.
    pub fn crowd(hub: &mut Node, count: usize) -> Vec<Self> {
        let mut config = hub.transport.config();
        config.set("RC_RX_QUEUE_LEN", "255").unwrap();
        let context = Context::new(&config).unwrap();
        let member = |_| {
            let mut node = Node::on(hub.transport, context.clone(), false);
            let token = hub.inbox.connections.len();
            hub.worker.connect(&node.worker.address().unwrap()).unwrap();
            hub.await_connections(token as u64 + 1);
            node.await_connections(1);
            Self { node, token, sent: Tally::default() }
        };
        (0..count).map(member).collect()
    }

    /// Has the hub send it a message, and returns whether the lane took that.
    pub fn is_sent(&mut self, hub: &mut Node, len: usize) -> bool {
        let (number, lane) = (self.sent.count, &mut hub.inbox.connections[self.token].lanes[0]);
        match lane.send(number as u8, len, Pace::Now, |slot| slot.push(pattern(number, len))) {
            Err(Status::NoResource) => return false,
            posted => _ = posted.unwrap(),
        }
        self.sent.add(len);
        true
    }

    /// Checks that all has arrived, and that the adapter carried it.
    #[track_caller]
    pub fn check_delivery(&mut self, hub: &mut Node) {
        hub.until(|_| {
            self.node.progress();
            self.node.inbox.received == self.sent
        });
        assert_eq!(hub.inbox.connections[self.token].lanes[0].replayed(), 0);
    }
}
