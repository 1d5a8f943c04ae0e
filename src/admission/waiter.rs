//! A request between one attempt and the next. It holds a place in one queue, and nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use super::claim::{Claim, Refusal, Role, Turn};
use super::counter::{Counter, Seat};
use super::queue::{Bell, Queue, Rank};
use super::shard::{Shard, bring_up};
use crate::limit::{Fit, MILLISECOND, Micros, Moment, Reason, SECOND, Usage};
use crate::pace::clock;

/// Nothing tells this replica when another frees a slot, so the first in line asks this often.
const SHARED_SLOT_RETRY: Micros = 25 * MILLISECOND;

pub(crate) struct Waiter {
    arrived: Micros,
    /// The caller's own deadline, besides those of the limits.
    until: Micros,
    turn: Turn,
    place: Option<Place>,
}

/// A place in a queue, given up on drop.
struct Place {
    counter: Arc<Counter>,
    seat: Seat,
    rank: Rank,
    bell: Arc<Bell>,
    /// Why it would lose the place to another request.
    eviction: Reason,
}

impl Waiter {
    pub fn new(arrived: Micros) -> Self {
        Self { arrived, until: Micros::MAX, turn: Turn::NEW, place: None }
    }

    pub(super) fn until(deadline: Micros) -> Self {
        Self { until: deadline, ..Self::new(0) }
    }

    /// To pass to each attempt.
    pub fn turn(&self) -> Turn {
        self.turn
    }

    /// Whether this request has ever been in a queue.
    pub fn has_waited(&self) -> bool {
        self.turn != Turn::NEW
    }

    /// Call before each attempt. True, with the refusal noted, if another request took its place.
    pub fn is_evicted(&self, claims: &mut [Claim<'_>]) -> bool {
        let Some(place) = self.place.as_ref().filter(|place| place.bell.is_evicted()) else {
            return false;
        };
        let claim =
            claims.iter_mut().find(|claim| Arc::ptr_eq(&claim.limit.counter, &place.counter));
        let fit = if place.eviction == Reason::Replaced { Fit::Never } else { Fit::OnRelease };
        claim.map(|claim| claim.refusal = Some(Refusal { reason: place.eviction, fit })).is_some()
    }

    /// Call after a refused attempt. Queues the request and gives the time to try again, unless
    /// [`Self::poll_called`] comes first. None: the refusals on the claims are final.
    pub fn hold(&mut self, claims: &mut [Claim<'_>], now: Moment) -> Option<Micros> {
        let mut is_final = false;
        for claim in claims.iter_mut() {
            let Some(refusal) = claim.blocker() else { continue };
            let can_wait = claim.limit.wait > 0 || claim.limit.role == Role::Throttle;
            if !can_wait || refusal.reason != Reason::Spent || refusal.fit == Fit::Never {
                is_final = true;
            } else if now.steady.saturating_add(refusal.severity().max(1)) > self.deadline(claim) {
                is_final = true;
                if self.has_waited() {
                    claim.refusal = Some(Refusal { reason: Reason::WaitTimeout, ..refusal });
                }
            }
        }
        if is_final {
            // A throttle would have let it wait, so the throttle is not what refuses it.
            let throttles = claims.iter_mut().filter(|claim| claim.limit.role == Role::Throttle);
            for claim in throttles {
                claim.refusal.take_if(|refusal| refusal.reason == Reason::Spent);
            }
            return None;
        }
        if self.is_evicted(claims) {
            return None;
        }
        // Stay put while that queue still refuses. A throttle comes last, so that only a request
        // which passes its other limits replaces a waiter.
        let blocked = claims.iter_mut().filter_map(|claim| Some((claim.blocker()?, claim)));
        let (refusal, claim) = blocked.max_by_key(|(refusal, claim)| {
            (claim.limit.role != Role::Throttle, self.is_queued_for(claim), refusal.severity())
        })?;
        if !self.is_queued_for(claim) {
            self.place = None;
            if let Err(refusal) = self.join(claim, refusal, now) {
                claim.refusal = Some(refusal);
                return None;
            }
        }
        Some(self.next_try(claim, refusal.fit, now.steady).min(self.deadline(claim)))
    }

    /// Ready when it is worth trying again early.
    pub fn poll_called(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.place.as_ref().map_or(Poll::Ready(()), |place| place.bell.poll_rung(cx))
    }

    /// Waits until `time`, or until it is worth trying again.
    pub async fn rest_until(&self, time: Micros) {
        let called = std::future::poll_fn(|cx| self.poll_called(cx));
        if time == Micros::MAX {
            return called.await;
        }
        let _ = tokio::time::timeout_at(clock::instant(time), called).await;
    }

    fn deadline(&self, claim: &Claim<'_>) -> Micros {
        match claim.limit.role {
            Role::Throttle => Micros::MAX,
            _ => self.arrived.saturating_add(claim.limit.wait).min(self.until),
        }
    }

    fn is_queued_for(&self, claim: &Claim<'_>) -> bool {
        let place = self.place.as_ref();
        place.is_some_and(|p| Arc::ptr_eq(&p.counter, &claim.limit.counter) && p.seat == claim.seat)
    }

    /// Only the first in line keeps a timer. The rest are called as they move up.
    fn next_try(&self, claim: &Claim<'_>, fit: Fit, now: Micros) -> Micros {
        let is_first = self.place.as_ref().is_some_and(|place| {
            let shard = place.counter.lock(place.seat);
            shard.queues.get(&place.seat.key).and_then(Queue::first) == Some(place.rank)
        });
        match (fit, claim.limit.shared) {
            _ if !is_first => Micros::MAX,
            (Fit::After(wait), false) => now.saturating_add(wait),
            // Another replica's refund or reset may make room sooner.
            (Fit::After(wait), true) => now + wait.min(SECOND),
            (_, true) => now + SHARED_SLOT_RETRY,
            (_, false) => Micros::MAX,
        }
    }

    fn join(&mut self, claim: &Claim<'_>, refusal: Refusal, now: Moment) -> Result<(), Refusal> {
        static NEXT_TURN: AtomicU64 = AtomicU64::new(0);
        let turn =
            if self.has_waited() { self.turn } else { Turn(NEXT_TURN.fetch_add(1, Relaxed)) };
        let (counter, seat) = (&claim.limit.counter, claim.seat);
        let is_throttle = claim.limit.role == Role::Throttle;
        let mut shard = counter.lock(seat);
        let mut queue = shard.queues.remove(&seat.key).unwrap_or_default();
        let rank = queue.rank(claim.tier, claim.client, turn);
        let joined = if is_throttle {
            replace_waiter(&mut queue, turn)
        } else {
            let fit =
                fit_behind(&mut shard, claim, queue.cost_ahead(rank), now).unwrap_or(refusal.fit);
            let refusal = Refusal { fit, ..refusal };
            if now.steady.saturating_add(refusal.severity()) > self.deadline(claim) {
                Err(refusal)
            } else {
                make_room(&mut queue, rank, claim.limit.queue, fit)
            }
        };
        if joined.is_ok() {
            let bell = Arc::<Bell>::default();
            queue.join(rank, claim.client, claim.cost, Arc::clone(&bell));
            let eviction = if is_throttle { Reason::Replaced } else { Reason::QueueFull };
            self.place = Some(Place { counter: Arc::clone(counter), seat, rank, bell, eviction });
            self.turn = turn;
        }
        if queue.len() > 0 {
            shard.queues.insert(seat.key, queue);
        }
        joined
    }
}

/// When the claim fits once those ahead have gone, where a clock can tell.
fn fit_behind(shard: &mut Shard, claim: &Claim<'_>, ahead: u64, now: Moment) -> Option<Fit> {
    if ahead == 0 || claim.limit.role == Role::Slots {
        return None;
    }
    let found = shard.table.find(claim.seat.key).map(|position| shard.table.at(position).1.clone());
    let mut usage = found.unwrap_or(Usage::fresh(claim.tier));
    let mut rule = bring_up(&shard.rules, &mut usage, claim.tier, now);
    if claim.limit.shared {
        // Known only while the key is spent. At best this replica gets all that the fleet regains.
        let spent = shard.spent.get(&claim.key)?;
        rule = claim.limit.rule(claim.tier);
        usage = rule.mirror(spent.room, claim.tier, clock::moment(spent.learnt));
        rule.advance(&mut usage, now);
    }
    Some(rule.fit(&usage, claim.cost, ahead, now))
}

/// At a throttle the newer of two requests stays.
fn replace_waiter(queue: &mut Queue, turn: Turn) -> Result<(), Refusal> {
    match queue.last() {
        Some(waiter) if waiter.turn > turn => return Err(Refusal::outright(Reason::Replaced)),
        Some(waiter) => queue.evict(waiter),
        None => {}
    }
    Ok(())
}

/// A full queue drops whoever would go last, so one client or a low tier cannot fill it for all.
fn make_room(queue: &mut Queue, rank: Rank, max: usize, fit: Fit) -> Result<(), Refusal> {
    match queue.last() {
        _ if queue.len() < max => {}
        Some(last) if last > rank => queue.evict(last),
        _ => return Err(Refusal { reason: Reason::QueueFull, fit }),
    }
    Ok(())
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut shard = self.counter.lock(self.seat);
        let Some(queue) = shard.queues.get_mut(&self.seat.key) else { return };
        queue.leave(self.rank);
        if queue.len() == 0 {
            shard.queues.remove(&self.seat.key);
        }
    }
}
