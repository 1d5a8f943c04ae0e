//! The counts behind the metrics. Each is made at load, so a request looks nothing up.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts};

use super::{LastMinute, Offenders};
use crate::limit::{Micros, Reason, SECOND};

const SECONDS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
/// Points in a method's history.
const HISTORY: usize = 90;

/// A histogram that gets its name and labels when it is scraped.
pub(crate) struct Durations(pub(super) Histogram);

impl Default for Durations {
    fn default() -> Self {
        let options = HistogramOpts::new("seconds", "-").buckets(SECONDS.into());
        Self(Histogram::with_opts(options).expect("the name and buckets are valid constants"))
    }
}

impl Durations {
    #[inline]
    pub fn observe(&self, duration: Micros) {
        self.0.observe(duration as f64 / SECOND as f64);
    }
}

/// Requests admitted and refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tick {
    pub admitted: u64,
    pub refused: u64,
}

/// What happened to one method's requests.
#[derive(Default)]
pub(crate) struct MethodStats {
    /// Counts by status, a hundred at a time as they first occur.
    statuses: [OnceLock<Box<[AtomicU64; 100]>>; 10],
    refused: AtomicU64,
    pub duration: Durations,
    pub wait: Durations,
    /// The totals at the last tick, and what each recent tick added.
    history: Mutex<(Tick, VecDeque<Tick>)>,
}

impl MethodStats {
    #[inline]
    pub fn count(&self, status: u16, refused: bool) {
        let class = &self.statuses[usize::from(status / 100) % 10];
        let counts = class.get_or_init(|| Box::new([const { AtomicU64::new(0) }; 100]));
        counts[usize::from(status % 100)].fetch_add(1, Relaxed);
        if refused {
            self.refused.fetch_add(1, Relaxed);
        }
    }

    /// Each status that has occurred, with its count.
    pub fn statuses(&self) -> impl Iterator<Item = (usize, u64)> {
        let classes = self.statuses.iter().enumerate();
        let classes = classes.filter_map(|(class, counts)| Some((class * 100, counts.get()?)));
        let all = classes.flat_map(|(first, counts)| (first..).zip(counts.iter()));
        all.map(|(status, count)| (status, count.load(Relaxed))).filter(|(_, count)| *count > 0)
    }

    /// Adds a point to the history.
    pub fn tick(&self) {
        let refused = self.refused.load(Relaxed);
        let total: u64 = self.statuses().map(|(_, count)| count).sum();
        let (last, history) = &mut *self.history.lock();
        let admitted = total.saturating_sub(refused).max(last.admitted);
        let added = Tick { admitted: admitted - last.admitted, refused: refused - last.refused };
        *last = Tick { admitted, refused };
        history.push_back(added);
        // Leading silence is implied, which keeps idle methods free.
        while history.len() > HISTORY || history.front() == Some(&Tick::default()) {
            history.pop_front();
        }
    }

    /// Up to the last 90 ticks, oldest first.
    pub fn history(&self) -> Vec<Tick> {
        self.history.lock().1.iter().copied().collect()
    }
}

/// One limit's refusals, over every method that shares its counter.
#[derive(Default)]
pub(crate) struct LimitStats {
    pub last_minute: LastMinute,
    pub offenders: Offenders,
}

/// One limit's refusals of one method, by reason.
#[derive(Default)]
pub(crate) struct RefusalCounts([AtomicU64; Reason::ALL.len()]);

impl RefusalCounts {
    pub fn add(&self, reason: Reason) {
        self.0[reason as usize].fetch_add(1, Relaxed);
    }

    pub fn get(&self, reason: Reason) -> u64 {
        self.0[reason as usize].load(Relaxed)
    }
}
