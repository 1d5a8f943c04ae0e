//! A bucket that starts full and regains one token every period/count.

use super::{Micros, Room, Tally};

/// A tally is the debt at a time, in fractions of a token chosen so that each microsecond repays
/// a whole number of them. Nothing is rounded.
///
/// The debt counts one token more than was taken, and is 0 only when fresh. While that last token
/// is repaid the bucket is full but keeps its beat, so a client that comes a little late loses no
/// fraction. The beat starts anew once a whole token has overflowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TokenBucket {
    pub burst: u64,
    /// Fractions in one token.
    pub unit: u64,
    /// Fractions regained each microsecond.
    pub step: u64,
}

impl TokenBucket {
    pub fn new(count: u64, period: Micros, burst: u64) -> Self {
        let burst = if count == 0 { 0 } else { burst };
        let (count, period) = (count.max(1), period.max(1));
        let common = gcd(count, period);
        Self { burst, unit: period / common, step: count / common }
    }

    /// Whether a full burst, and some debt beyond it, fits the 64 bits of a tally.
    pub fn is_exact(&self) -> bool {
        self.burst.checked_mul(self.unit).is_some_and(|fractions| fractions < 1 << 62)
    }

    /// One of `parts` equal shares, with the burst rounded up.
    pub(super) fn share(&self, parts: u64) -> Self {
        Self::new(self.step, self.unit.saturating_mul(parts), self.burst.div_ceil(parts))
    }

    /// The tokens that come within `span`, rounded up.
    pub fn regains_in(&self, span: Micros) -> u64 {
        span.saturating_mul(self.step).div_ceil(self.unit)
    }

    fn fractions(&self, tokens: u64) -> u64 {
        tokens.saturating_mul(self.unit)
    }

    pub(super) fn used(&self, tally: Tally) -> u64 {
        tally.used.saturating_sub(1) / self.unit
    }

    pub(super) fn advance(&self, tally: Tally, now: Micros) -> Tally {
        let regained = now.saturating_sub(tally.at).saturating_mul(self.step);
        Tally { at: now.max(tally.at), used: tally.used.saturating_sub(regained) }
    }

    pub(super) fn charge(&self, tally: Tally, amount: u64) -> Tally {
        let debt = if tally.used == 0 { self.unit } else { tally.used };
        Tally { used: debt.saturating_add(self.fractions(amount)), ..tally }
    }

    pub(super) fn refund(&self, tally: Tally, amount: u64) -> Tally {
        let debt = tally.used.saturating_sub(self.fractions(amount));
        Tally { used: if debt > self.unit { debt } else { 0 }, ..tally }
    }

    pub(super) fn wait(&self, tally: Tally, amount: u64) -> Micros {
        match self.charge(tally, amount).used.saturating_sub(self.fractions(self.burst + 1)) {
            0 => 0,
            excess => excess.div_ceil(self.step),
        }
    }

    pub(super) fn room(&self, tally: Tally) -> Room {
        let remaining = self.burst.saturating_sub(self.used(tally));
        let next = self.wait(tally, self.burst.min(remaining + 1));
        Room { remaining, next, full: self.wait(tally, self.burst) }
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
