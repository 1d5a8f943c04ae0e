//! Admits a request against all of its limits, or against none.
//!
//! A request is a list of [`Claim`]s. [`take`] decides on them in memory and gives a [`Ticket`],
//! which frees its slots when dropped. [`attempt`] does the same through the store for shared
//! limits. A [`Waiter`] holds a refused request's place in a queue until it is worth trying again.

mod claim;
mod counter;
mod limiters;
mod queue;
mod shard;
mod shared;
mod ticket;
mod visit;
mod waiter;

#[cfg(test)]
mod tests;

pub(crate) use claim::{Claim, Limit, Refusal, Role, Turn, take};
pub(crate) use counter::Counter;
pub use limiters::{AcquireError, BucketSet, MultiLimit, Permit, Rate, Semaphore};
pub(crate) use shared::{attempt, inspect, write_back};
pub(crate) use ticket::Ticket;
pub(crate) use waiter::Waiter;
