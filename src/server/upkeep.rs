//! The chores of a running process, none of them on a request's path.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};

use super::loader::Loader;
use crate::admin::TICK;
use crate::admission;
use crate::pace::{AutoBundler, LeadingEdge, clock};
use crate::proxy;
use crate::rules::{Kept, Verifier};
use crate::store::{Change, Lane, StateDir};

const SECOND: Duration = Duration::from_secs(1);
/// Entries of each shard that one sweep looks at: a million keys in about half a minute.
const SWEEP_BUDGET: usize = 512;
/// With the time to write, this keeps what `kill -9` loses under a second.
const SAVE_EVERY: Duration = Duration::from_millis(250);
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
const FADE_EVERY: Duration = Duration::from_secs(60);
const RETRY_STORE_EVERY: Duration = Duration::from_millis(250);
const REFRESH_KEYS_EVERY: Duration = Duration::from_secs(300);
/// Tokens that name unknown keys cannot make the proxy ask more often than this.
const REFETCH_KEYS_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Upkeep {
    loader: Arc<Loader>,
    chores: JoinSet<()>,
    /// For the admin port and for writing back.
    pub lane: Option<Lane>,
    saver: Option<AutoBundler<Vec<Change>>>,
}

impl Upkeep {
    /// Waits for a first word from the store and for the token keys, but starts without them.
    pub async fn start(loader: &Arc<Loader>) -> Self {
        let (fleet, state) = {
            let registry = loader.registry.lock();
            (registry.fleet.clone(), registry.state.clone())
        };
        let (lane, saver) =
            (fleet.map(Lane::spawn), state.map(|state| saver(state, Arc::clone(loader))));
        let mut upkeep = Self { loader: Arc::clone(loader), chores: JoinSet::new(), lane, saver };
        if let Some(lane) = upkeep.lane.clone() {
            keep_up_with_fleet(loader, &lane).await;
            upkeep.repeat(RETRY_STORE_EVERY, move |loader| {
                let lane = lane.clone();
                async move {
                    if lane.fleet.is_up() {
                        sleep(SECOND - RETRY_STORE_EVERY).await;
                    }
                    keep_up_with_fleet(&loader, &lane).await;
                }
            });
        }
        if let Some(saver) = upkeep.saver.clone() {
            upkeep.repeat(SAVE_EVERY, move |loader| save(loader, saver.clone()));
        }
        let mut keys = KeyFetcher::default();
        keys.refresh(loader).await;
        let watched = Arc::clone(loader);
        upkeep.chores.spawn(async move {
            loop {
                sleep(SECOND / 4).await;
                keys.refresh(&watched).await;
            }
        });
        upkeep.repeat(SECOND, |loader| async move {
            drop(spawn_blocking(move || sweep(&loader)).await)
        });
        upkeep.repeat(SECOND, |loader| async move {
            let endpoints = loader.proxy.plan.load().endpoints.clone();
            join_all(endpoints.iter().map(|endpoint| endpoint.check())).await;
        });
        upkeep.repeat(RESOLVE_EVERY, |loader| async move {
            let endpoints = loader.proxy.plan.load().endpoints.clone();
            join_all(endpoints.iter().map(|endpoint| endpoint.resolve())).await;
        });
        upkeep.repeat(TICK, |loader| async move {
            loader.proxy.plan.load().rules.targets.iter().for_each(|target| target.stats.tick());
        });
        upkeep.repeat(FADE_EVERY, |loader| async move {
            loader
                .proxy
                .plan
                .load()
                .rules
                .limits
                .iter()
                .for_each(|limit| limit.kept.stats.offenders.fade());
        });
        upkeep
    }

    /// Runs `chore` for ever, with `pause` before each run.
    fn repeat<F: Future<Output = ()> + Send>(
        &mut self,
        pause: Duration,
        chore: impl Fn(Arc<Loader>) -> F + Send + 'static,
    ) {
        let loader = Arc::clone(&self.loader);
        self.chores.spawn(async move {
            loop {
                sleep(pause).await;
                chore(Arc::clone(&loader)).await;
            }
        });
    }

    /// Stops the chores, saves the last usage and leaves the fleet.
    pub async fn finish(mut self) {
        self.chores.shutdown().await;
        if let Some(saver) = self.saver {
            save(Arc::clone(&self.loader), saver.clone()).await;
            saver.drain().await;
        }
        if let Some(state) = &self.loader.registry.lock().state {
            state.close();
        }
        if let Some(lane) = self.lane {
            lane.fleet.leave().await;
        }
    }
}

fn counters(loader: &Loader) -> Vec<Kept> {
    loader.registry.lock().counters().cloned().collect()
}

fn sweep(loader: &Loader) {
    clock::follow_wall_clock();
    for kept in counters(loader) {
        kept.limit.counter.sweep(SWEEP_BUDGET, clock::now());
    }
    loader.registry.lock().forget_unused();
}

async fn keep_up_with_fleet(loader: &Loader, lane: &Lane) {
    lane.fleet.beat().await;
    // A reload sets the shares itself, and may hold the registry for a while.
    let Some(shared) = loader.registry.try_lock().map(|registry| {
        let shared = registry.counters().filter(|kept| kept.limit.shared);
        Vec::from_iter(
            shared.inspect(|kept| kept.enforce(Some(&lane.fleet), clock::now())).cloned(),
        )
    }) else {
        return;
    };
    for kept in shared.iter().filter(|_| lane.fleet.is_up()) {
        admission::write_back(&kept.limit, lane).await;
    }
}

async fn save(loader: Arc<Loader>, saver: AutoBundler<Vec<Change>>) {
    let mut changes = Vec::new();
    counters(&loader)
        .iter()
        .for_each(|kept| kept.limit.counter.changes(&kept.tiers, clock::now(), &mut changes));
    // This never waits, so stopping the chore cannot lose what it has taken.
    let _ = saver.try_add(changes);
}

fn saver(state: Arc<StateDir>, loader: Arc<Loader>) -> AutoBundler<Vec<Change>> {
    let complaints = Arc::new(LeadingEdge::new(Duration::from_secs(60)));
    AutoBundler::spawn(usize::MAX, usize::MAX, move |changes: Vec<Vec<Change>>| {
        let (state, status, complaints) =
            (Arc::clone(&state), Arc::clone(&loader.status), Arc::clone(&complaints));
        async move {
            if let Ok(Err(error)) =
                spawn_blocking(move || state.save(changes.into_iter().flatten())).await
            {
                status.state_writes_failed.fetch_add(1, Relaxed);
                if complaints.try_fire() {
                    tracing::error!(
                        "cannot save usage, which goes on being counted in memory: {error}"
                    );
                }
            }
        }
    })
}

/// Keeps the keys from a JWKS URL fresh.
#[derive(Default)]
struct KeyFetcher {
    /// For whom it last tried, when, and whether that worked.
    last: Option<(Arc<Verifier>, Instant, bool)>,
}

impl KeyFetcher {
    async fn refresh(&mut self, loader: &Loader) {
        let Some(verifier) = loader.proxy.plan.load().rules.verifier.clone() else { return };
        let last = self.last.as_ref().filter(|(last, ..)| Arc::ptr_eq(last, &verifier));
        let is_due = last.is_none_or(|(_, tried, worked)| match tried.elapsed() {
            age if age < REFETCH_KEYS_AFTER => false,
            age => verifier.take_wants_keys() || !worked || age >= REFRESH_KEYS_EVERY,
        });
        if !is_due {
            return;
        }
        let result = proxy::fetch_keys(&verifier).await;
        if let (Err(cause), None | Some((.., true))) = (&result, last) {
            let effect = if verifier.has_keys() {
                "the last keys stay in use"
            } else {
                "no token verifies yet"
            };
            tracing::error!("{cause} ({effect})");
        }
        self.last = Some((Arc::clone(&verifier), Instant::now(), result.is_ok()));
    }
}
