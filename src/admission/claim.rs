//! What a request asks of a limit, and the all-or-nothing decision.

use std::sync::Arc;

use super::counter::{Counter, Seat};
use super::ticket::{Ledger, Ticket};
use crate::limit::{Fit, Micros, Moment, Reason, Room, Rule, of_tier};

/// A limit's options, with its counter. A reload makes a new one around the same counter.
#[derive(Debug)]
pub(crate) struct Limit {
    pub counter: Arc<Counter>,
    /// One rule for everyone, or one for each tier. For a shared limit these are the fleet's,
    /// while the counter has this replica's share.
    pub rules: Arc<[Rule]>,
    /// When `rules` took effect.
    pub since: Micros,
    pub role: Role,
    pub wait: Micros,
    pub queue: usize,
    pub dry_run: bool,
    /// Counted in the store.
    pub shared: bool,
    /// The ticket keeps its charge at hand, to change it later.
    pub settles: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Slots,
    Allowance,
    /// Its queue holds only the newest request.
    Throttle,
    /// It is charged as the response flows, and refuses only when its amount is 0.
    Bandwidth,
}

impl Limit {
    /// A limit in this process that lets nobody wait.
    pub fn new(counter: Arc<Counter>, rules: Arc<[Rule]>) -> Self {
        let role = if matches!(rules[0], Rule::Slots(_)) { Role::Slots } else { Role::Allowance };
        Self {
            counter,
            rules,
            since: 0,
            role,
            wait: 0,
            queue: 0,
            dry_run: false,
            shared: false,
            settles: false,
        }
    }

    pub fn rule(&self, tier: u8) -> &Rule {
        of_tier(&self.rules, tier)
    }
}

/// One request's demand on one limit. Admission fills in the last three fields.
#[derive(Debug)]
pub(crate) struct Claim<'a> {
    pub limit: &'a Arc<Limit>,
    /// The caller's name for this claim, to settle it by.
    pub tag: u8,
    pub tier: u8,
    /// Gets its own entry even when the key table is full.
    pub listed: bool,
    /// The key's fingerprint; 0 for a limit without a key.
    pub key: u64,
    /// The fingerprint of the client's address, which stands in for a key that finds no room.
    pub address: u64,
    /// Who takes turns with whom in a queue.
    pub client: u64,
    pub cost: u64,
    /// Where it was counted.
    pub seat: Seat,
    /// Under `dry_run`, what would have happened.
    pub refusal: Option<Refusal>,
    pub room: Room,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub reason: Reason,
    /// `Now` means that there is room, but others are waiting for it.
    pub fit: Fit,
}

impl Refusal {
    /// A refusal that waiting cannot help.
    pub fn outright(reason: Reason) -> Self {
        Self { reason, fit: Fit::Never }
    }

    /// Longer for a refusal that keeps the request out longer.
    pub fn severity(self) -> Micros {
        match self.fit {
            Fit::Now | Fit::OnRelease => 0,
            Fit::After(wait) => wait,
            Fit::Never => Micros::MAX,
        }
    }
}

impl<'a> Claim<'a> {
    pub fn new(limit: &'a Arc<Limit>, key: u64, cost: u64) -> Self {
        Self {
            limit,
            tag: 0,
            tier: 0,
            listed: false,
            key,
            address: 0,
            client: 0,
            cost,
            seat: Seat::default(),
            refusal: None,
            room: Room::default(),
        }
    }

    /// The refusal, if it keeps the request out.
    #[inline]
    pub fn blocker(&self) -> Option<Refusal> {
        self.refusal.filter(|_| !self.limit.dry_run)
    }

    /// Forgets the last attempt's refusal. A missing key is the caller's finding, and stands.
    pub(super) fn clear(&mut self) {
        self.refusal.take_if(|refusal| refusal.reason != Reason::MissingKey);
    }

    /// Whom a refusal is counted against: the key, or the address where there is none.
    pub fn offender(&self) -> u64 {
        if self.key == 0 { self.address } else { self.key }
    }
}

/// A request's place in the order of arrival. It is kept from one queue to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn(pub(super) u64);

impl Turn {
    /// Behind everyone who waits.
    pub const NEW: Self = Self(u64::MAX);
}

/// What a pass over the claims does with one of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Treatment {
    Count(Ledger),
    /// The store will count it. Refuse now only what is known to be refused.
    Screen,
    Skip,
}

/// Charges every claim in memory, or none. The claims must be in the order of their counters.
#[inline]
pub(crate) fn take(claims: &mut [Claim<'_>], turn: Turn, now: Moment) -> Option<Ticket> {
    let mut ticket = Ticket::default();
    let pass = Pass { turn, now, treat: |_: &Limit| Treatment::Count(Ledger::Local) };
    pass.run(claims, true, &mut ticket).then_some(ticket)
}

pub(super) struct Pass<F> {
    pub turn: Turn,
    pub now: Moment,
    pub treat: F,
}

impl<F: Fn(&Limit) -> Treatment> Pass<F> {
    /// Locks and checks each claim on the way down, and charges on the way back if all passed.
    /// One order for all requests keeps this free of deadlock.
    pub fn run(&self, claims: &mut [Claim<'_>], passing: bool, ticket: &mut Ticket) -> bool {
        let Some((claim, rest)) = claims.split_first_mut() else { return passing };
        let limit = claim.limit;
        let treatment = (self.treat)(limit);
        if treatment != Treatment::Skip {
            claim.clear();
        }
        if let (Treatment::Count(ledger), None) = (treatment, claim.refusal) {
            let mut visit = limit.counter.examine(claim, self.turn, self.now);
            let admitted = self.run(rest, passing && claim.blocker().is_none(), ticket);
            let is_charged = admitted && claim.refusal.is_none();
            if is_charged && claim.cost > 0 {
                visit.charge(claim.cost, ledger, self.now);
            }
            claim.room = visit.room(self.now);
            if is_charged {
                ticket.hold(claim, ledger, self.now);
            }
            return admitted;
        }
        if treatment == Treatment::Screen && claim.refusal.is_none() {
            limit.counter.screen(claim, self.turn, self.now);
        }
        self.run(rest, passing && claim.blocker().is_none(), ticket)
    }
}
