//! One limit's usage for all of its keys. It outlives reloads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use super::claim::{Claim, Refusal, Role, Turn};
use super::shard::{Shard, bring_up};
use super::visit::Visit;
use crate::limit::{Fit, Moment, Reason, Room, Rule, SECOND, Usage, of_tier};
use crate::store::{Change, Saved};

/// With a million keys a shard has 12,500: growing or retuning one takes well under 1 ms, and they
/// just fit an index of 16,384.
const SHARDS: usize = 80;
/// Entries to look at, in search of room, for each new key that finds the table full.
const SWEEP_ON_INSERT: usize = 16;
/// After retuning this many keys, a worker that wants the same core gets it.
const YIELD_AFTER: usize = 4096;
const MIN_RESERVE: usize = 1024;
const MAX_RESERVE: usize = 65_536;

/// Where a key is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seat {
    shard: u8,
    pub(super) key: u64,
}

/// On cache lines of its own, so that workers on other keys do not contend.
#[repr(align(128))]
struct Padded(Mutex<Shard>);

pub(crate) struct Counter {
    /// Names it in the store and the state directory.
    pub id: u64,
    /// Counters are always locked in this order.
    pub order: u64,
    /// One; or with a key, [`SHARDS`] and then the reserve, which counts by client address.
    shards: Box<[Padded]>,
    /// Entries in the table, and in the reserve.
    sizes: [AtomicUsize; 2],
    max_keys: AtomicUsize,
    /// The latest second in which the store answered, then the fullest key in it in 16 bits.
    pub(super) fullest_in_store: AtomicU64,
}

/// A counter's live use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub keys: u64,
    pub waiting: u64,
    /// Slots held, or tokens used, over the keys looked at.
    pub used: u64,
    /// The fullest of those keys, from 0 to 1.
    pub fullest: f64,
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Counter {
    /// `max_keys` is None for a limit without a key.
    pub fn new(id: u64, rules: &Arc<[Rule]>, max_keys: Option<usize>, is_saved: bool) -> Self {
        static NEXT_ORDER: AtomicU64 = AtomicU64::new(0);
        let shard = |_| Padded(Mutex::new(Shard::new(Arc::clone(rules), is_saved)));
        Self {
            id,
            order: NEXT_ORDER.fetch_add(1, Relaxed),
            shards: (0..if max_keys.is_some() { SHARDS + 1 } else { 1 }).map(shard).collect(),
            sizes: Default::default(),
            fullest_in_store: AtomicU64::new(0),
            max_keys: AtomicUsize::new(max_keys.unwrap_or(usize::MAX)),
        }
    }

    pub(super) fn is_keyed(&self) -> bool {
        self.shards.len() > 1
    }

    #[inline]
    pub(super) fn seat(&self, key: u64) -> Seat {
        // The index of a shard's table uses the lowest and the highest bits.
        let shard = if self.is_keyed() { (key >> 40) as usize % SHARDS } else { 0 };
        Seat { shard: shard as u8, key }
    }

    #[inline]
    pub(super) fn lock(&self, seat: Seat) -> MutexGuard<'_, Shard> {
        self.shards[usize::from(seat.shard)].0.lock()
    }

    /// Locks each shard in turn.
    pub(super) fn each_shard(&self) -> impl Iterator<Item = (Seat, MutexGuard<'_, Shard>)> {
        let seats = (0..self.shards.len()).map(|shard| Seat { shard: shard as u8, key: 0 });
        seats.map(|seat| (seat, self.lock(seat)))
    }

    pub(super) fn size(&self, seat: Seat) -> &AtomicUsize {
        &self.sizes[usize::from(seat.shard) / SHARDS]
    }

    /// Whether one more key fits, after a short search for idle ones.
    pub(super) fn has_room(&self, shard: &mut Shard, seat: Seat, now: Moment) -> bool {
        let max = match self.max_keys.load(Relaxed) {
            max_keys if usize::from(seat.shard) < SHARDS => max_keys,
            max_keys => (max_keys / 16).clamp(MIN_RESERVE, MAX_RESERVE),
        };
        self.size(seat).load(Relaxed) < max || {
            let freed = shard.sweep(SWEEP_ON_INSERT, now, |rule, usage| rule.used(usage) == 0);
            self.size(seat).fetch_sub(freed, Relaxed) - freed < max
        }
    }

    /// Locks the claim's key and notes on the claim whether it is refused.
    #[inline]
    pub(super) fn examine(&self, claim: &mut Claim<'_>, turn: Turn, now: Moment) -> Visit<'_> {
        let mut visit = self.visit(self.seat(claim.key), claim.tier);
        if visit.position.is_none() && self.is_keyed() && !claim.listed {
            visit = self.seat_newcomer(visit, claim, now);
        }
        claim.seat = visit.seat;
        let Shard { rules, table, queues, .. } = &mut *visit.shard;
        let usage = visit.position.map_or(&mut visit.unstored, |position| table.at(position).1);
        let rule = bring_up(rules, usage, claim.tier, now);
        let fit = rule.fit(usage, claim.cost, 0, now);
        let is_behind = || {
            let queue = (!queues.is_empty()).then(|| queues.get(&visit.seat.key)).flatten();
            queue.is_some_and(|queue| !queue.lets_pass(claim.tier, turn))
        };
        let is_paced = claim.limit.role == Role::Bandwidth && fit != Fit::Never;
        if claim.refusal.is_none() && !is_paced && (fit != Fit::Now || is_behind()) {
            claim.refusal = Some(Refusal { reason: Reason::Spent, fit });
        }
        visit
    }

    #[inline]
    pub(super) fn visit(&self, seat: Seat, tier: u8) -> Visit<'_> {
        let shard = self.lock(seat);
        let position = shard.table.find(seat.key);
        Visit { counter: self, shard, seat, position, unstored: Usage::fresh(tier) }
    }

    /// Finds a place for a key with no entry: its own, or its client's address in the reserve.
    fn seat_newcomer<'a>(
        &'a self,
        mut own: Visit<'a>,
        claim: &mut Claim<'_>,
        now: Moment,
    ) -> Visit<'a> {
        let has_room = self.has_room(&mut own.shard, own.seat, now);
        if has_room && self.sizes[1].load(Relaxed) == 0 {
            return own;
        }
        let mut reserve = self.visit(Seat { shard: SHARDS as u8, key: claim.address }, claim.tier);
        match reserve.position {
            // This key may be one that was counted there, so it starts from that usage.
            Some(position) if has_room => {
                let (_, rule, usage) = reserve.shard.current(position, now);
                if rule.fit(usage, claim.cost, 0, now) != Fit::Now {
                    return reserve;
                }
                if claim.limit.role != Role::Slots {
                    own.unstored = usage.clone();
                }
                own
            }
            None if has_room => own,
            Some(_) => reserve,
            None => {
                if !self.has_room(&mut reserve.shard, reserve.seat, now) {
                    claim.refusal =
                        Some(Refusal { reason: Reason::TooManyKeys, fit: Fit::OnRelease });
                }
                reserve
            }
        }
    }

    /// Changes a key's usage outside admission. Every release comes through here, and wakes
    /// whoever waits for that key.
    #[inline]
    pub(super) fn adjust<T>(
        &self,
        seat: Seat,
        tier: u8,
        now: Moment,
        change: impl FnOnce(&Rule, &mut Usage) -> T,
    ) -> T {
        let mut visit = self.visit(seat, tier);
        let result = visit.change(tier, now, change);
        visit.shard.wake(seat.key);
        result
    }

    /// What `key` has left, under the rule of `tier` or else of the tier it last had.
    pub fn peek(&self, key: u64, tier: Option<u8>, now: Moment) -> (u8, Room) {
        let mut visit = self.visit(self.seat(key), tier.unwrap_or(u8::MAX));
        let mut usage =
            visit.position.map_or(visit.unstored, |at| visit.shard.table.at(at).1.clone());
        let tier = tier.unwrap_or(usage.tier());
        (tier, bring_up(&visit.shard.rules, &mut usage, tier, now).room(&usage, now))
    }

    /// Gives `key` a fresh start.
    pub fn reset(&self, key: u64, now: Moment) {
        self.lock(self.seat(key)).spent.remove(&key);
        self.adjust(self.seat(key), 0, now, |_, usage| *usage = Usage::fresh(0));
    }

    /// Applies new numbers to existing keys, one shard at a time. `moved` has each tier's new
    /// index, or nothing if they stay.
    pub fn retune(&self, rules: &Arc<[Rule]>, moved: &[u8], now: Moment) {
        for (_, mut shard) in self.each_shard() {
            if shard.retune(rules, moved, now) > YIELD_AFTER {
                drop(shard);
                std::thread::yield_now();
            }
        }
    }

    pub fn set_max_keys(&self, max_keys: usize) {
        self.max_keys.store(max_keys, Relaxed);
    }

    /// Drops keys that are fresh again, looking at up to `budget` in each shard.
    pub fn sweep(&self, budget: usize, now: Moment) {
        for (seat, mut shard) in self.each_shard() {
            let freed = shard.sweep(budget, now, |_, usage| usage.is_fresh());
            if freed > 0 {
                self.size(seat).fetch_sub(freed, Relaxed);
                shard.table.shrink();
            }
            shard.spent.retain(|_, spent| spent.believed_until > now.steady);
            if shard.spent.is_empty() {
                shard.spent.shrink_to_fit();
            }
        }
    }

    pub fn keys(&self) -> usize {
        self.sizes.iter().map(|size| size.load(Relaxed)).sum()
    }

    /// Looks at up to `sample` keys in each shard.
    pub fn load(&self, sample: usize, now: Moment) -> Load {
        let mut load = Load { keys: self.keys() as u64, ..Load::default() };
        for (_, mut shard) in self.each_shard() {
            load.waiting += shard.queues.values().map(|queue| queue.len() as u64).sum::<u64>();
            for position in 0..shard.table.len().min(sample) {
                let (_, rule, usage) = shard.current(position as u32, now);
                load.used = load.used.saturating_add(rule.used(usage));
                load.fullest =
                    load.fullest.max(rule.used(usage) as f64 / rule.capacity().max(1) as f64);
            }
        }
        let in_store = self.fullest_in_store.load(Relaxed);
        if (in_store >> 16) + 5 > now.steady / SECOND {
            load.fullest = f64::from(in_store as u16) / f64::from(u16::MAX);
        }
        Load { fullest: load.fullest.min(1.0), ..load }
    }

    /// What changed since the last call, for the state directory. The reserve is saved as the
    /// counter after this one. `tiers` names each tier.
    pub fn changes(&self, tiers: &[u64], now: Moment, into: &mut Vec<Change>) {
        for (seat, mut shard) in self.each_shard() {
            let Some(unsaved) = shard.unsaved.as_mut().map(std::mem::take) else { return };
            let id = self.saved_ids()[usize::from(seat.shard) / SHARDS];
            into.extend(unsaved.into_iter().map(|key| {
                let saved = shard.table.find(key).map(|position| {
                    let (_, rule, usage) = shard.current(position, now);
                    let expires = now.wall.saturating_add(rule.room(usage, now).full);
                    Saved {
                        usage: usage.clone(),
                        tier: *of_tier(tiers, usage.tier()),
                        unit: rule.unit(),
                        expires,
                    }
                });
                ((id, key), saved)
            }));
        }
    }

    /// What the table and the reserve are saved as.
    pub fn saved_ids(&self) -> [u64; 2] {
        [self.id, self.id.wrapping_add(1)]
    }

    /// Puts back a key that was saved under `id`, perhaps with other numbers.
    pub fn restore(&self, id: u64, key: u64, saved: Saved, now: Moment) {
        let seat = if id == self.id { self.seat(key) } else { Seat { shard: SHARDS as u8, key } };
        let mut visit = self.visit(seat, 0);
        visit.unstored = saved.usage;
        of_tier(&visit.shard.rules, visit.unstored.tier()).adopt(
            &mut visit.unstored,
            saved.unit,
            now,
        );
        visit.store();
    }
}
