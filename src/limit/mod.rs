//! The algorithms and the key table. Integers only, with `now` as an argument.

mod adaptive;
mod fixed_window;
mod quota;
mod rule;
mod sliding_window;
mod table;
mod token_bucket;
mod usage;

#[cfg(test)]
mod tests;

pub(crate) use adaptive::Adaptive;
pub(crate) use fixed_window::FixedWindow;
pub(crate) use quota::{CalendarUnit, Quota};
pub(crate) use rule::Rule;
pub(crate) use sliding_window::SlidingWindow;
pub(crate) use table::KeyTable;
pub(crate) use token_bucket::TokenBucket;
pub(crate) use usage::{Tally, Usage};

use std::time::Duration;

/// A span in microseconds, or a time in microseconds from the Unix epoch.
///
/// Microseconds keep a time exact in the 53 bits that Redis's Lua offers.
pub(crate) type Micros = u64;

pub(crate) const MILLISECOND: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000_000;

/// `duration` in microseconds, capped so that adding it to a time cannot overflow.
pub(crate) fn micros(duration: Duration) -> Micros {
    const CENTURY: Micros = 100 * 365 * 86_400 * SECOND;
    duration.as_micros().min(u128::from(CENTURY)) as Micros
}

/// A tier's entry in a list that has one for each tier, or one for everyone.
#[inline]
pub(crate) fn of_tier<T>(entries: &[T], tier: impl Into<usize>) -> &T {
    &entries[tier.into().min(entries.len() - 1)]
}

/// One instant on two clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Moment {
    /// Never steps. Rates follow it.
    pub steady: Micros,
    /// The time of day. Quotas follow it.
    pub wall: Micros,
}

impl Moment {
    /// A moment at which the two clocks agree.
    pub fn at(time: Micros) -> Self {
        Self { steady: time, wall: time }
    }
}

/// What a key has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub remaining: u64,
    /// Until `remaining` next grows; 0 when nothing is used.
    pub next: Micros,
    /// Until nothing is used.
    pub full: Micros,
}

/// When an amount will fit, absent other traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    Now,
    After(Micros),
    /// When a slot is freed, which no clock can tell.
    OnRelease,
    Never,
}

/// Why a limit refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// No slot or allowance is left.
    Spent,
    QueueFull,
    WaitTimeout,
    /// A newer request took its place at a throttle.
    Replaced,
    MissingKey,
    /// The key table and its reserve are both full.
    TooManyKeys,
    StoreDown,
    Shutdown,
}

impl Reason {
    pub const ALL: [Self; 8] = [
        Self::Spent,
        Self::QueueFull,
        Self::WaitTimeout,
        Self::Replaced,
        Self::MissingKey,
        Self::TooManyKeys,
        Self::StoreDown,
        Self::Shutdown,
    ];

    /// The name used in metrics, events and logs.
    pub fn label(self) -> &'static str {
        match self {
            Self::Spent => "exceeded",
            Self::QueueFull => "queue_full",
            Self::WaitTimeout => "wait_timeout",
            Self::Replaced => "replaced",
            Self::MissingKey => "missing_key",
            Self::TooManyKeys => "too_many_keys",
            Self::StoreDown => "store_down",
            Self::Shutdown => "shutdown",
        }
    }
}
