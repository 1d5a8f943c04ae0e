//! What outlives a reload: counters by identity, and statistics by place.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Fingerprinter;
use super::fingerprint::stable_id;
use crate::admission::{self, Counter, Role};
use crate::config::{self, Kind, Place};
use crate::limit::{Adaptive, Micros, Moment, Rule};
use crate::observe::{LimitStats, MethodStats, Published, RefusalCounts, ServiceEvents};
use crate::pace::AutoBundler;
use crate::store::{Fleet, StateDir, StateError};

pub(crate) struct Registry {
    pub fingerprinter: Fingerprinter,
    pub state: Option<Arc<StateDir>>,
    pub fleet: Option<Arc<Fleet>>,
    pub publisher: Option<AutoBundler<Published>>,
    /// Also those of removed limits, until their usage has run out.
    counters: HashMap<String, Kept>,
    pub(super) methods: HashMap<Place, Arc<MethodStats>>,
    pub(super) refusals: HashMap<(Place, String), Arc<RefusalCounts>>,
    events: HashMap<String, (config::Events, Arc<ServiceEvents>)>,
}

/// One limit's lasting state, with its latest options.
#[derive(Clone)]
pub(crate) struct Kept {
    pub limit: Arc<admission::Limit>,
    pub stats: Arc<LimitStats>,
    /// Stands for the name of each tier that the counter knows by index.
    pub tiers: Arc<[u64]>,
    adaptive: Arc<Mutex<Option<Adaptive>>>,
}

impl Registry {
    /// One that keeps nothing outside the process, until its fields say otherwise.
    pub fn new(fingerprinter: Fingerprinter) -> Self {
        let (state, fleet, publisher, counters, methods, refusals, events) = Default::default();
        Self { fingerprinter, state, fleet, publisher, counters, methods, refusals, events }
    }

    pub fn knows(&self, limit: &config::Limit) -> bool {
        self.counters.contains_key(&limit.identity())
    }

    pub fn counters(&self) -> impl Iterator<Item = &Kept> {
        self.counters.values()
    }

    /// Makes the counter for a limit that has none, with what was saved for it. This changes
    /// nothing that is in use.
    pub(super) fn prepare(
        &mut self,
        limit: &config::Limit,
        tiers: &Arc<[u64]>,
        now: Moment,
    ) -> Result<(), StateError> {
        if self.knows(limit) {
            return Ok(());
        }
        let (identity, rules) = (limit.identity(), rules(limit));
        let lasts =
            !limit.shared && matches!(limit.kind, Kind::Rate | Kind::Quota | Kind::Throttle);
        let state = self.state.as_ref().filter(|_| lasts);
        let max_keys = (!limit.key.is_empty()).then_some(limit.max_keys);
        let counter = Counter::new(stable_id(&identity), &rules, max_keys, state.is_some());
        for (state, id) in
            state.into_iter().flat_map(|state| counter.saved_ids().map(|id| (state, id)))
        {
            state.load(id, |key, mut saved| {
                saved.usage.set_tier(index_of(saved.tier, tiers));
                counter.restore(id, key, saved, now);
            })?;
        }
        let limit = Arc::new(admission::Limit {
            since: now.steady,
            ..admission::Limit::new(Arc::new(counter), rules)
        });
        self.counters.insert(
            identity,
            Kept {
                limit,
                stats: Arc::default(),
                tiers: Arc::clone(tiers),
                adaptive: Arc::default(),
            },
        );
        Ok(())
    }

    /// Puts a prepared limit's numbers and options into effect.
    pub(super) fn retune(
        &mut self,
        limit: &config::Limit,
        tiers: &Arc<[u64]>,
        now: Moment,
    ) -> Option<Kept> {
        let kept = self.counters.get_mut(&limit.identity())?;
        let rules = rules(limit);
        kept.limit = Arc::new(admission::Limit {
            counter: Arc::clone(&kept.limit.counter),
            since: if kept.limit.rules == rules { kept.limit.since } else { now.steady },
            rules,
            role: match limit.kind {
                Kind::Concurrency | Kind::AutoConcurrency { .. } => Role::Slots,
                Kind::Rate | Kind::Quota => Role::Allowance,
                Kind::Throttle => Role::Throttle,
                Kind::Bandwidth => Role::Bandwidth,
            },
            wait: limit.wait,
            queue: limit.queue,
            dry_run: limit.dry_run,
            shared: limit.shared,
            settles: limit.settles(),
        });
        let mut adaptive = kept.adaptive.lock();
        match limit.kind {
            Kind::AutoConcurrency { min, max } => {
                adaptive.get_or_insert_with(|| Adaptive::new(min, max)).set_bounds(min, max)
            }
            _ => *adaptive = None,
        }
        drop(adaptive);
        let old = std::mem::replace(&mut kept.tiers, Arc::clone(tiers));
        let moved =
            Vec::from_iter(old.iter().filter(|_| old != *tiers).map(|&tier| index_of(tier, tiers)));
        kept.limit.counter.set_max_keys(limit.max_keys);
        kept.enforce_moving(&moved, self.fleet.as_deref(), now);
        Some(kept.clone())
    }

    pub(super) fn events(&mut self, service: &str, settings: config::Events) -> Arc<ServiceEvents> {
        if let Some((_, events)) = self.events.get(service).filter(|(old, _)| *old == settings) {
            return Arc::clone(events);
        }
        let events = Arc::new(ServiceEvents::new(service, settings, self.publisher.clone()));
        self.events.insert(service.into(), (settings, Arc::clone(&events)));
        events
    }

    /// Drops what no table or request uses, and has run out.
    pub fn forget_unused(&mut self) {
        self.counters
            .retain(|_, kept| Arc::strong_count(&kept.limit) > 1 || kept.limit.counter.keys() > 0);
        self.methods.retain(|_, stats| Arc::strong_count(stats) > 1);
        self.refusals.retain(|_, counts| Arc::strong_count(counts) > 1);
        self.events.retain(|_, (_, events)| Arc::strong_count(events) > 1);
    }
}

impl Kept {
    /// Gives the counter the numbers that this process enforces: those of the file, its share of
    /// them, or what `auto` has found.
    pub fn enforce(&self, fleet: Option<&Fleet>, now: Moment) {
        self.enforce_moving(&[], fleet, now);
    }

    fn enforce_moving(&self, moved_tiers: &[u8], fleet: Option<&Fleet>, now: Moment) {
        let adaptive = self.adaptive.lock();
        let rules = match (&*adaptive, fleet.filter(|_| self.limit.shared)) {
            (Some(adaptive), _) => Arc::from([Rule::Slots(adaptive.limit())]),
            (None, Some(fleet)) => {
                self.limit.rules.iter().map(|rule| rule.share(fleet.replicas())).collect()
            }
            (None, None) => Arc::clone(&self.limit.rules),
        };
        self.limit.counter.retune(&rules, moved_tiers, now);
    }

    /// What `concurrency: auto` has found.
    pub fn found_value(&self) -> Option<u64> {
        self.adaptive.lock().as_ref().map(Adaptive::limit)
    }

    /// Tells `concurrency: auto` how long the upstream took to answer a request of `method`.
    pub fn observe(&self, method: u64, latency: Micros, now: Moment) {
        // A reload may have made it a fixed number since the request began.
        let Some(adaptive) = &mut *self.adaptive.lock() else { return };
        if adaptive.observe(method, latency, self.limit.counter.load(1, now).used, now.steady) {
            self.limit.counter.retune(&Arc::from([Rule::Slots(adaptive.limit())]), &[], now);
        }
    }
}

/// A tier that is gone becomes the last, which is everyone else's.
fn index_of(tier: u64, tiers: &[u64]) -> u8 {
    tiers.iter().position(|&other| other == tier).unwrap_or(tiers.len() - 1) as u8
}

/// A rule for each tier. One that is `off` makes no claims, and borrows another's rule so that
/// usage from before still runs out.
fn rules(limit: &config::Limit) -> Arc<[Rule]> {
    let any = limit.amounts.iter().flatten().next();
    limit
        .amounts
        .iter()
        .filter_map(|amount| amount.as_ref().or(any))
        .map(|a| a.rule.clone())
        .collect()
}
