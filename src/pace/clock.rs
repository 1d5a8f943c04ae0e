//! Time from the Unix epoch, anchored at start and advanced monotonically, so it can be stored.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::limit::{MILLISECOND, Micros, Moment, micros};

static ANCHOR: LazyLock<(Instant, Micros)> = LazyLock::new(|| (Instant::now(), time_of_day()));
/// The wall clock less the steady one, so that a request reads only one clock.
static WALL_OFFSET: AtomicI64 = AtomicI64::new(0);

fn time_of_day() -> Micros {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, micros)
}

#[inline]
pub(crate) fn steady() -> Micros {
    let (origin, epoch) = *ANCHOR;
    let now = Instant::now();
    match now.checked_duration_since(origin) {
        Some(since) => epoch + since.as_secs() * 1_000_000 + u64::from(since.subsec_micros()),
        // A paused runtime's clock can be behind the anchor.
        None => epoch - micros(origin - now + Duration::from_nanos(999)),
    }
}

#[inline]
pub(crate) fn now() -> Moment {
    moment(steady())
}

/// The steady time `steady`, with its time of day.
#[inline]
pub(crate) fn moment(steady: Micros) -> Moment {
    Moment { steady, wall: steady.saturating_add_signed(WALL_OFFSET.load(Relaxed)) }
}

/// The runtime's instant for a steady time.
pub(crate) fn instant(at: Micros) -> Instant {
    Instant::now() + Duration::from_micros(at.saturating_sub(steady()))
}

/// Picks up a step of the wall clock.
pub(crate) fn follow_wall_clock() {
    let offset = time_of_day() as i64 - steady() as i64;
    // Two readings always differ a little; following that would only make the time jitter.
    if offset.abs_diff(WALL_OFFSET.load(Relaxed)) > 50 * MILLISECOND {
        WALL_OFFSET.store(offset, Relaxed);
    }
}
