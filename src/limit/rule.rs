//! One interface over the algorithms.

use super::{
    Fit, FixedWindow, Micros, Moment, Quota, Room, SlidingWindow, Tally, TokenBucket, Usage,
};

/// An algorithm with its numbers.
///
/// Call [`Rule::advance`] first: every other method expects usage that is up to date.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// So many at a time. A refund frees a slot.
    Slots(u64),
    TokenBucket(TokenBucket),
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    Quota(Quota),
}

impl Rule {
    /// The most that a fresh key can take at once.
    pub fn capacity(&self) -> u64 {
        match self {
            Self::Slots(count)
            | Self::TokenBucket(TokenBucket { burst: count, .. })
            | Self::FixedWindow(FixedWindow { count, .. })
            | Self::SlidingWindow(SlidingWindow { count, .. })
            | Self::Quota(Quota { count, .. }) => *count,
        }
    }

    /// What a tally counts one token as.
    pub fn unit(&self) -> u64 {
        if let Self::TokenBucket(bucket) = self { bucket.unit } else { 1 }
    }

    /// Whole tokens or slots in use.
    pub fn used(&self, usage: &Usage) -> u64 {
        let tally = usage.tally();
        if let Self::TokenBucket(bucket) = self { bucket.used(tally) } else { tally.used }
    }

    /// Forgets what has run out by `now`.
    #[inline]
    pub fn advance(&self, usage: &mut Usage, now: Moment) {
        match self {
            Self::Slots(_) => {}
            Self::TokenBucket(bucket) => usage.update(|tally| bucket.advance(tally, now.steady)),
            Self::FixedWindow(window) => usage.update(|tally| window.advance(tally, now.steady)),
            Self::SlidingWindow(window) => usage.update_marks(|m| window.advance(m, now.steady)),
            Self::Quota(quota) => usage.update(|tally| quota.advance(tally, now.wall)),
        }
    }

    /// When `cost` fits, if `ahead` is taken first.
    #[inline]
    pub fn fit(&self, usage: &Usage, cost: u64, ahead: u64, now: Moment) -> Fit {
        if cost.max(1) > self.capacity() {
            return Fit::Never;
        }
        let amount = cost.saturating_add(ahead);
        let is_over = |count| usage.tally().used.saturating_add(amount) > count;
        let wait = match self {
            Self::Slots(count) if is_over(*count) => return Fit::OnRelease,
            Self::TokenBucket(bucket) => bucket.wait(usage.tally(), amount),
            Self::FixedWindow(window) => window.wait(usage.tally(), amount, now.steady),
            Self::SlidingWindow(window) => window.wait(usage.marks(), amount, now.steady),
            Self::Quota(quota) if is_over(quota.count) => usage.tally().at.saturating_sub(now.wall),
            Self::Slots(_) | Self::Quota(_) => 0,
        };
        if wait == 0 { Fit::Now } else { Fit::After(wait) }
    }

    /// Takes `amount` whether or not it fits.
    #[inline]
    pub fn charge(&self, usage: &mut Usage, amount: u64, now: Moment) {
        match self {
            _ if amount == 0 => {}
            Self::SlidingWindow(window) => {
                usage.update_marks(|marks| window.charge(marks, amount, now.steady));
            }
            Self::TokenBucket(bucket) => usage.update(|tally| bucket.charge(tally, amount)),
            _ => usage.update(|tally| Tally { used: tally.used.saturating_add(amount), ..tally }),
        }
    }

    /// Gives back `amount` that was taken at `charged`, unless its window has closed since.
    pub fn refund(&self, usage: &mut Usage, amount: u64, charged: Moment, now: Moment) {
        match self {
            Self::SlidingWindow(window) => {
                let charge = Tally { at: charged.steady, used: amount };
                usage.update_marks(|marks| window.refund(marks, charge, now.steady));
            }
            Self::FixedWindow(_) if charged.steady < usage.tally().at => {}
            Self::Quota(quota) if quota.reset_after(charged.wall) < usage.tally().at => {}
            Self::TokenBucket(bucket) => usage.update(|tally| bucket.refund(tally, amount)),
            _ => usage.update(|tally| Tally { used: tally.used.saturating_sub(amount), ..tally }),
        }
    }

    #[inline]
    pub fn room(&self, usage: &Usage, now: Moment) -> Room {
        let tally = usage.tally();
        let remaining = self.capacity().saturating_sub(tally.used);
        let (next, full) = match self {
            Self::TokenBucket(bucket) => return bucket.room(tally),
            Self::Slots(_) => (0, 0),
            _ if tally.used == 0 => (0, 0),
            Self::FixedWindow(window) => {
                let closes = window.closes_in(tally, now.steady);
                (closes, closes)
            }
            Self::SlidingWindow(window) => (
                window.wait(usage.marks(), window.count.min(remaining + 1), now.steady),
                window.expires_in(&tally, now.steady),
            ),
            Self::Quota(_) => {
                let resets = tally.at.saturating_sub(now.wall);
                (resets, resets)
            }
        };
        Room { remaining, next, full }
    }

    /// Takes over usage that was kept in tokens of `unit` under other numbers of this algorithm.
    pub fn adopt(&self, usage: &mut Usage, unit: u64, now: Moment) {
        match self {
            Self::TokenBucket(bucket) if bucket.unit != unit => usage.update(|tally| {
                let scaled = u128::from(tally.used) * u128::from(bucket.unit);
                let used = scaled.div_ceil(u128::from(unit.max(1))).try_into().unwrap_or(u64::MAX);
                Tally { used, ..tally }
            }),
            Self::Quota(quota) if usage.tally().at > now.wall => {
                usage.update(|tally| Tally { at: quota.reset_after(now.wall), ..tally });
            }
            _ => {}
        }
        self.advance(usage, now);
    }

    /// One of `parts` equal shares of this rule, rounded up.
    pub fn share(&self, parts: u64) -> Self {
        let count = self.capacity().div_ceil(parts);
        match self {
            Self::Slots(_) => Self::Slots(count),
            Self::TokenBucket(bucket) => Self::TokenBucket(bucket.share(parts)),
            Self::FixedWindow(window) => Self::FixedWindow(FixedWindow { count, ..*window }),
            Self::SlidingWindow(window) => Self::SlidingWindow(SlidingWindow { count, ..*window }),
            Self::Quota(quota) => Self::Quota(Quota { count, ..quota.clone() }),
        }
    }

    /// Usage that leaves no more than `room`, which another party counted.
    pub fn mirror(&self, room: Room, tier: u8, now: Moment) -> Usage {
        let used = self.capacity().saturating_sub(room.remaining);
        let opened = |period: Micros| (now.steady + room.full).saturating_sub(period);
        let tally = match self {
            _ if used == 0 => Tally::default(),
            Self::Slots(_) => Tally { at: 0, used },
            Self::TokenBucket(bucket) => bucket.charge(Tally { at: now.steady, used: 0 }, used),
            Self::FixedWindow(window) => Tally { at: opened(window.period), used },
            Self::SlidingWindow(window) => {
                return Usage::from_marks(tier, [Tally { at: opened(window.period), used }].into());
            }
            Self::Quota(_) => Tally { at: now.wall + room.full, used },
        };
        Usage::from_tally(tier, tally)
    }
}
