//! Batching without timers: the handler's own pace sets the size of a bundle.

use std::sync::Arc;

use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Semaphore, mpsc, watch};

/// Hands items to one handler at a time, in bundles.
///
/// An item that arrives when the handler is idle goes at once. What arrives while it runs is the
/// next bundle, in order. Clones feed the same handler; dropping the last one drains it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let (written, bundles) = std::sync::mpsc::channel();
/// let bundler = sluicegate::AutoBundler::spawn(100, 2, move |bundle: Vec<u32>| {
///     written.send(bundle).unwrap();
///     async {}
/// });
/// for item in 1..=3 {
///     bundler.add(item).await.unwrap();
/// }
/// bundler.drain().await;
/// assert_eq!(Vec::from_iter(bundles), [vec![1, 2], vec![3]]);
/// # }
/// ```
#[derive(Debug)]
pub struct AutoBundler<T> {
    items: mpsc::Sender<T>,
    order: Arc<watch::Sender<Order>>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Order {
    Run,
    Drain,
    Cancel,
}

/// Why an item was not added. It holds the item.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddError<T> {
    /// As many items are waiting as the bundler holds.
    #[error("the bundler is full")]
    Full(T),
    /// The bundler was cancelled or drained.
    #[error("the bundler has stopped")]
    Stopped(T),
}

impl<T: Send + 'static> AutoBundler<T> {
    /// Starts a bundler on the current Tokio runtime. Up to `capacity` items wait, and `handler`
    /// gets at most `max` at a time. Both are at least 1.
    pub fn spawn<F>(
        capacity: usize,
        max: usize,
        mut handler: impl FnMut(Vec<T>) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send,
    {
        let (items, mut inbox) = mpsc::channel(capacity.clamp(1, Semaphore::MAX_PERMITS));
        let (order, mut orders) = watch::channel(Order::Run);
        tokio::spawn(async move {
            let mut open = true;
            while *orders.borrow() != Order::Cancel {
                let mut bundle = Vec::new();
                tokio::select! {
                    biased;
                    _ = orders.changed(), if open => {
                        inbox.close();
                        open = false;
                    }
                    count = inbox.recv_many(&mut bundle, max.max(1)) => match count {
                        0 => break,
                        _ => handler(bundle).await,
                    },
                }
            }
            // Whoever waits for the stop may count on these being gone.
            drop((inbox, handler));
        });
        Self { items, order: Arc::new(order) }
    }
}

impl<T> AutoBundler<T> {
    /// Adds an item, waiting for room.
    pub async fn add(&self, item: T) -> Result<(), AddError<T>> {
        self.items.send(item).await.map_err(|unsent| AddError::Stopped(unsent.0))
    }

    /// Adds an item if there is room now.
    pub fn try_add(&self, item: T) -> Result<(), AddError<T>> {
        self.items.try_send(item).map_err(|error| match error {
            TrySendError::Full(item) => AddError::Full(item),
            TrySendError::Closed(item) => AddError::Stopped(item),
        })
    }

    /// Stops after the bundle in hand, dropping the items that wait.
    pub fn cancel(&self) {
        self.order.send_replace(Order::Cancel);
    }

    /// Takes no more items, and waits until those already added have been handled.
    pub async fn drain(&self) {
        self.order.send_modify(|order| {
            if *order < Order::Drain {
                *order = Order::Drain;
            }
        });
        self.stopped().await;
    }

    /// Waits until the handler has run for the last time.
    pub async fn stopped(&self) {
        self.order.closed().await;
    }
}

impl<T> Clone for AutoBundler<T> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), order: Arc::clone(&self.order) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use parking_lot::Mutex;
    use tokio::time::{Instant, sleep};

    use super::*;

    const HANDLING: Duration = Duration::from_millis(300);
    const TICK: Duration = Duration::from_millis(10);

    type Seen = Arc<Mutex<Vec<(Instant, Vec<u32>)>>>;

    fn slow(capacity: usize, max: usize) -> (AutoBundler<u32>, Seen) {
        let seen = Seen::default();
        let log = Arc::clone(&seen);
        let bundler = AutoBundler::spawn(capacity, max, move |bundle| {
            log.lock().push((Instant::now(), bundle));
            sleep(HANDLING)
        });
        (bundler, seen)
    }

    fn bundles(seen: &Seen) -> Vec<Vec<u32>> {
        seen.lock().iter().map(|(_, bundle)| bundle.clone()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_goes_at_once_and_bundles_settle_at_the_handlers_pace() {
        let ((bundler, seen), start) = (slow(1000, 1000), Instant::now());
        for item in 0..300 {
            bundler.add(item).await.unwrap();
            sleep(TICK).await;
        }
        bundler.drain().await;
        assert_eq!(bundles(&seen).concat(), Vec::from_iter(0..300));
        let seen = seen.lock();
        assert_eq!(seen[0], (start, vec![0]));
        assert!(seen[1..10].iter().all(|(_, bundle)| bundle.len().abs_diff(30) <= 1));
        assert!(seen.windows(2).all(|pair| pair[1].0 - pair[0].0 >= HANDLING));
    }

    #[tokio::test(start_paused = true)]
    async fn one_add_reports_full_and_the_other_waits_for_room() {
        let ((bundler, seen), start) = (slow(3, 2), Instant::now());
        bundler.try_add(0).unwrap();
        sleep(TICK).await;
        (1..=3).for_each(|item| bundler.try_add(item).unwrap());
        assert_eq!(bundler.try_add(4), Err(AddError::Full(4)));
        bundler.add(4).await.unwrap();
        assert_eq!(start.elapsed(), HANDLING);
        bundler.drain().await;
        assert_eq!(bundles(&seen), [vec![0], vec![1, 2], vec![3, 4]]);
        assert_eq!(bundler.add(5).await, Err(AddError::Stopped(5)));
    }

    #[tokio::test(start_paused = true)]
    async fn cancelling_finishes_the_bundle_in_hand_and_drops_the_rest() {
        let ((bundler, seen), start) = (slow(10, 1), Instant::now());
        (0..3).for_each(|item| bundler.try_add(item).unwrap());
        sleep(TICK).await;
        bundler.cancel();
        bundler.stopped().await;
        assert_eq!((bundles(&seen), start.elapsed()), (vec![vec![0]], HANDLING));
        assert_eq!(bundler.try_add(9), Err(AddError::Stopped(9)));
    }
}
