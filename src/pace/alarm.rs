//! A deadline that can move on every request without touching the timer wheel.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::time::Sleep;

use super::clock;
use crate::limit::Micros;

/// A timer that is set again only when it goes off early or the deadline moves closer.
///
/// Poll it with the same waker throughout: the waker is registered only when the timer is set.
#[derive(Default)]
pub(crate) struct Alarm {
    timer: Option<Pin<Box<Sleep>>>,
    set_for: Micros,
}

impl Alarm {
    /// Ready once `deadline` has passed.
    pub fn poll_at(&mut self, cx: &mut Context<'_>, deadline: Micros) -> Poll<()> {
        if self.set_for <= deadline && self.timer.as_ref().is_some_and(|t| !t.is_elapsed()) {
            return Poll::Pending;
        }
        if clock::steady() >= deadline {
            return Poll::Ready(());
        }
        let at = clock::instant(deadline);
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at)));
        timer.as_mut().reset(at);
        self.set_for = deadline;
        // Out of budget, the timer would not register the waker.
        std::pin::pin!(tokio::task::unconstrained(timer.as_mut())).poll(cx)
    }
}
