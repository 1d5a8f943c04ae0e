//! An upgraded connection, such as a WebSocket. It holds its request's slots while it is open.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};
use tokio::time::timeout;

use super::session::Session;
use super::wire::WireIo;
use crate::proxy::exchange::Exchange;
use crate::proxy::upstream::Download;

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
        let Some((upstream, early)) = self.download.take_upgraded().await else { return };
        let (from_upstream, mut to_upstream) = split(upstream);
        let (mut from_client, mut to_client) =
            (WireIo(Rc::clone(&session.wire)), WireIo(Rc::clone(&session.wire)));
        let up = pin!(async {
            copy(&mut from_client, &mut to_upstream).await?;
            to_upstream.shutdown().await
        });
        let down = pin!(async {
            copy(&mut early.as_ref().chain(from_upstream), &mut to_client).await?;
            session.wire.shut_down().await
        });
        let relay = async {
            match select(up, down).await {
                Either::Left((Ok(()), down)) => _ = timeout(HALF_CLOSED, down).await,
                Either::Right((Ok(()), up)) => _ = timeout(HALF_CLOSED, up).await,
                _ => {}
            }
        };
        let stalled = poll_fn(|cx| session.poll_deadline(cx, session.stall_deadline()));
        select(pin!(relay), pin!(stalled)).await;
    }
}
