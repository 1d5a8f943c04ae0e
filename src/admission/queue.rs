//! The order in which one key's waiters go: by tier, then in turn across clients, then by arrival.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;

use super::claim::Turn;

/// Tells a waiter that it is worth trying again, or that it has lost its place.
#[derive(Debug, Default)]
pub(super) struct Bell {
    rung: AtomicBool,
    evicted: AtomicBool,
    waker: AtomicWaker,
}

impl Bell {
    pub fn ring(&self) {
        self.rung.store(true, SeqCst);
        self.waker.wake();
    }

    pub fn poll_rung(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        if self.rung.swap(false, SeqCst) { Poll::Ready(()) } else { Poll::Pending }
    }

    pub fn is_evicted(&self) -> bool {
        self.evicted.load(SeqCst)
    }
}

/// A place in line. Each client has one request in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    tier: u8,
    round: u64,
    pub turn: Turn,
}

struct Waiting {
    client: u64,
    cost: u64,
    bell: Arc<Bell>,
}

#[derive(Default)]
pub(super) struct Queue {
    line: BTreeMap<Rank, Waiting>,
    /// By tier: the round that was last served.
    served: HashMap<u8, u64>,
    /// By tier and client: its latest round, and how many of its requests wait.
    clients: HashMap<(u8, u64), (u64, usize)>,
    total_cost: u128,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.line.len()
    }

    pub fn first(&self) -> Option<Rank> {
        self.line.keys().next().copied()
    }

    pub fn last(&self) -> Option<Rank> {
        self.line.keys().next_back().copied()
    }

    /// Only the first in line may take what is free, and anyone with a better right than theirs.
    /// That lets a request which waited elsewhere pass, so stacked queues always make progress.
    pub fn lets_pass(&self, tier: u8, turn: Turn) -> bool {
        self.first()
            .is_none_or(|first| turn == first.turn || (tier, turn) < (first.tier, first.turn))
    }

    /// The place that a request would get.
    pub fn rank(&self, tier: u8, client: u64, turn: Turn) -> Rank {
        let served = self.served.get(&tier).copied().unwrap_or(0);
        let own = self.clients.get(&(tier, client)).map_or(0, |client| client.0);
        Rank { tier, round: served.max(own) + 1, turn }
    }

    /// What those who go before `rank` will take.
    pub fn cost_ahead(&self, rank: Rank) -> u64 {
        if self.first().is_none_or(|first| rank <= first) {
            return 0;
        }
        let behind: u128 =
            self.line.range(rank..).map(|(_, waiting)| u128::from(waiting.cost)).sum();
        (self.total_cost - behind).try_into().unwrap_or(u64::MAX)
    }

    pub fn join(&mut self, rank: Rank, client: u64, cost: u64, bell: Arc<Bell>) {
        let (round, waiting) = self.clients.entry((rank.tier, client)).or_default();
        (*round, *waiting) = (rank.round, *waiting + 1);
        self.total_cost += u128::from(cost);
        self.line.insert(rank, Waiting { client, cost, bell });
        if self.first() == Some(rank) {
            // What it waits for may have been freed since it was refused.
            self.wake_first();
        }
    }

    pub fn leave(&mut self, rank: Rank) -> Option<Arc<Bell>> {
        let was_first = self.first() == Some(rank);
        let Waiting { client, cost, bell } = self.line.remove(&rank)?;
        self.total_cost -= u128::from(cost);
        if let Some((round, waiting)) = self.clients.get_mut(&(rank.tier, client)) {
            *round -= u64::from(*round == rank.round);
            *waiting -= 1;
            if *waiting == 0 {
                self.clients.remove(&(rank.tier, client));
            }
        }
        if was_first {
            self.served.insert(rank.tier, rank.round);
            self.wake_first();
        }
        Some(bell)
    }

    pub fn evict(&mut self, rank: Rank) {
        if let Some(bell) = self.leave(rank) {
            bell.evicted.store(true, SeqCst);
            bell.ring();
        }
    }

    pub fn wake_first(&self) {
        if let Some(first) = self.line.values().next() {
            first.bell.ring();
        }
    }
}
