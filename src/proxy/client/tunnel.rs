//! An upgraded connection, such as a WebSocket. It holds its request's slots while it is open.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::timeout;

use super::session::Session;
use crate::proxy::exchange::Exchange;
use crate::proxy::upstream::Download;
use crate::proxy::wire::{Wire, WireIo};

/// After one side has finished sending, the other has this long.
const HALF_CLOSED: Duration = Duration::from_secs(5);

pub(in crate::proxy) struct Tunnel {
    download: Download,
    _exchange: Box<Exchange>,
}

impl Tunnel {
    /// Leaves a tunnel for the connection's task to run, once hyper has sent the 101.
    pub fn prepare(download: Download, exchange: Box<Exchange>) {
        let session = exchange.session.clone();
        session.tunnel.replace(Some(Box::new(Self { download, _exchange: exchange })));
    }

    pub(super) async fn run(mut self, session: &Session) {
        let Some(upstream) = self.download.take_upgraded().await else { return };
        let (up, down) =
            (pin!(pass(&session.wire, &upstream)), pin!(pass(&upstream, &session.wire)));
        let relay = async {
            match select(up, down).await {
                Either::Left((Ok(()), down)) => _ = timeout(HALF_CLOSED, down).await,
                Either::Right((Ok(()), up)) => _ = timeout(HALF_CLOSED, up).await,
                _ => {}
            }
        };
        let stalled = poll_fn(|cx| {
            // `copy` takes the outbox's word, and does not flush again when that could not send.
            let blocked = [&session.wire, &upstream]
                .into_iter()
                .filter(|wire| wire.blocked_since().is_some());
            blocked.for_each(|wire| _ = wire.poll_send(cx));
            session.poll_deadline(cx, session.stall_deadline())
        });
        select(pin!(relay), pin!(stalled)).await;
    }
}

async fn pass(from: &Rc<Wire>, to: &Rc<Wire>) -> std::io::Result<()> {
    tokio::io::copy(&mut WireIo(Rc::clone(from)), &mut WireIo(Rc::clone(to))).await?;
    to.shut_down().await
}
