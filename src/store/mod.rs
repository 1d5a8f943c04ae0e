//! Where usage lives outside the process: Redis, and the state directory.

mod connection;
mod events;
mod fleet;
mod lane;
mod state_dir;
mod wire;

#[cfg(test)]
mod tests;

pub(crate) use fleet::Fleet;
pub(crate) use lane::{Lane, Outage};
pub(crate) use state_dir::{Change, Saved, StateDir, StateError};
pub(crate) use wire::{Action, Answer, Entries, Entry};
