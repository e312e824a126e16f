//! The UCT tests, which use one lane of the transport that `-x` and `-d` name.

mod am;
mod inbox;
mod node;
mod resource;
mod rma;
mod space;

use anyhow::Result;

use super::Run;
use crate::spec::{Operation, UctOptions};
use node::Node;

/// Runs this side of a UCT test.
pub fn run(run: &Run<'_>, options: &UctOptions) -> Result<()> {
    let context = resource::open(run, options)?;
    let node = Node::connect(run, options, &context)?;
    match (run.test.kind.operation, run.test.verify) {
        (Operation::ActiveMessage, false) => am::measure::<false>(node),
        (Operation::ActiveMessage, true) => am::measure::<true>(node),
        (_, false) => rma::measure::<false>(node),
        (_, true) => rma::measure::<true>(node),
    }
}
