//! One key of a counter, while its shard is locked.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::counter::{Counter, Seat};
use super::shard::{Shard, bring_up};
use super::ticket::Ledger;
use crate::limit::{Moment, Room, Rule, Usage, of_tier};

/// A claim's locked shard, between checking and charging.
pub(super) struct Visit<'a> {
    pub counter: &'a Counter,
    pub shard: MutexGuard<'a, Shard>,
    pub seat: Seat,
    pub position: Option<u32>,
    /// The usage of a key that has no entry yet.
    pub unstored: Usage,
}

impl Visit<'_> {
    pub fn store(&mut self) {
        let usage = std::mem::replace(&mut self.unstored, Usage::fresh(0));
        self.position = Some(self.shard.table.insert(self.seat.key, usage));
        self.counter.size(self.seat).fetch_add(1, Relaxed);
    }

    /// Changes the key's usage, adding or removing its entry as needed.
    #[inline]
    pub fn change<T>(
        &mut self,
        tier: u8,
        now: Moment,
        change: impl FnOnce(&Rule, &mut Usage) -> T,
    ) -> T {
        let Shard { rules, table, .. } = &mut *self.shard;
        let usage = self.position.map_or(&mut self.unstored, |position| table.at(position).1);
        let result = change(bring_up(rules, usage, tier, now), usage);
        match (self.position, usage.is_fresh()) {
            (None, false) => self.store(),
            (Some(position), true) if self.counter.is_keyed() => {
                self.shard.table.remove(position);
                if !self.shard.owed.is_empty() {
                    self.shard.owed.remove(&self.seat.key);
                }
                self.counter.size(self.seat).fetch_sub(1, Relaxed);
            }
            _ => {}
        }
        self.shard.note_change(self.seat.key);
        result
    }

    /// The usage that was examined, and its rule.
    #[inline]
    fn examined(&mut self) -> (&Rule, &mut Usage) {
        let Shard { rules, table, .. } = &mut *self.shard;
        let usage = self.position.map_or(&mut self.unstored, |position| table.at(position).1);
        (of_tier(rules, usage.tier()), usage)
    }

    #[inline]
    pub fn charge(&mut self, cost: u64, ledger: Ledger, now: Moment) {
        let (rule, usage) = self.examined();
        rule.charge(usage, cost, now);
        if ledger == Ledger::Owed && !matches!(rule, Rule::Slots(_)) {
            *self.shard.owed.entry(self.seat.key).or_default() += cost;
        }
        if self.position.is_none() {
            self.store();
        }
        self.shard.note_change(self.seat.key);
    }

    #[inline]
    pub fn room(&mut self, now: Moment) -> Room {
        let (rule, usage) = self.examined();
        rule.room(usage, now)
    }
}
