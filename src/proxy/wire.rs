//! A socket that hyper only borrows, so that the proxy can time it, park it and gather its writes.
//!
//! Small writes wait in the wire until its worker has run every task that is ready, and then all
//! wires send together. That adds no delay when idle. Under load it makes one system call of many
//! HTTP/2 frames, keeps the proxy's code in the processor's caches, and wakes each peer once for
//! many messages.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::transport::{self, Transport};
use crate::limit::Micros;
use crate::pace::clock;

/// Gathered writes go out at this size, whether or not more would follow.
const GATHER_UP_TO: usize = 32 << 10;
/// A write this large is not worth copying.
const DIRECT_SIZE: usize = 8 << 10;

/// One worker's wires that have something to send.
#[derive(Default)]
pub(super) struct Outbox {
    wires: RefCell<Vec<Rc<Wire>>>,
    sender: Cell<Option<Waker>>,
    /// Buffers to gather in, so that a wire has one only while it needs it.
    buffers: RefCell<Vec<Vec<u8>>>,
}

pub(super) struct Wire {
    transport: RefCell<Transport>,
    outbox: Rc<Outbox>,
    /// Read from the socket, and not yet by hyper.
    unread: RefCell<Vec<u8>>,
    /// Who last read, and whether the runtime will wake them when there is more.
    reader: RefCell<Option<Waker>>,
    is_awaiting: Cell<bool>,
    /// While this is there, what hyper reads is copied to it.
    pub tap: RefCell<Option<Vec<u8>>>,
    /// A copy of the first write since `is_recording` was set.
    recorded: RefCell<Vec<u8>>,
    is_recording: Cell<bool>,
    gathered: RefCell<Vec<u8>>,
    /// Whom to wake if the socket does not take what was gathered.
    writer: RefCell<Waker>,
    blocked_since: Cell<Option<Micros>>,
}

/// The wire as a stream. Flushing it only promises a send, and shutting it down only sends.
pub(super) struct WireIo(pub Rc<Wire>);

impl Outbox {
    /// Sends for as long as the worker runs. Being woken puts it behind every task that is ready.
    pub async fn run(self: Rc<Self>) {
        const SPARE_BUFFERS: usize = 256;
        let mut wires = Vec::new();
        let sending = poll_fn(|cx| {
            self.sender.set(Some(cx.waker().clone()));
            std::mem::swap(&mut wires, &mut self.wires.borrow_mut());
            for wire in wires.drain(..) {
                let writer = wire.writer.borrow();
                match wire.poll_send(&mut Context::from_waker(&writer)) {
                    Poll::Pending => writer.wake_by_ref(),
                    // A broken connection shows when it is next read.
                    Poll::Ready(_) => wire.gathered.borrow_mut().clear(),
                }
            }
            self.buffers.borrow_mut().truncate(SPARE_BUFFERS);
            Poll::Pending
        });
        tokio::task::unconstrained(sending).await
    }
}

impl Wire {
    pub fn new(transport: Transport, outbox: &Rc<Outbox>) -> Rc<Self> {
        let (unread, reader, is_awaiting, tap, recorded, is_recording, gathered, blocked_since) =
            Default::default();
        let (outbox, writer) = (Rc::clone(outbox), Waker::noop().clone().into());
        Rc::new(Self {
            transport: transport.into(),
            outbox,
            unread,
            reader,
            is_awaiting,
            tap,
            recorded,
            is_recording,
            gathered,
            writer,
            blocked_since,
        })
    }

    /// What has been read ahead.
    pub fn unread(&self) -> std::cell::Ref<'_, Vec<u8>> {
        self.unread.borrow()
    }

    /// Reads ahead. False at the end of the stream.
    pub fn poll_fill(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut space = ReadBuf::uninit(&mut space);
        let read = ready!(self.read(cx, &mut space));
        self.unread.borrow_mut().extend_from_slice(space.filled());
        Poll::Ready(read.is_ok() && !space.filled().is_empty())
    }

    /// Takes back what hyper read but did not use.
    pub fn put_back(&self, unused: &[u8]) {
        self.unread.replace_with(|unread| [unused, unread].concat());
    }

    /// Forgets the last copy, and may keep one of the next write: hyper offers a head in one.
    #[inline]
    pub fn record_writes(&self, is_on: bool) {
        self.recorded.borrow_mut().clear();
        self.is_recording.set(is_on);
    }

    pub fn recorded_writes(&self) -> Vec<u8> {
        self.recorded.take()
    }

    /// Since when the peer has taken nothing of what there is to write.
    #[inline]
    pub fn blocked_since(&self) -> Option<Micros> {
        self.blocked_since.get()
    }

    /// Sends what was gathered, now.
    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut gathered = self.gathered.borrow_mut();
        while !gathered.is_empty() {
            let written = ready!(self.write(|transport| transport.poll_write(cx, &gathered)))?;
            gathered.drain(..written);
        }
        if gathered.capacity() > 0 {
            self.outbox.buffers.borrow_mut().push(std::mem::take(&mut gathered));
        }
        self.write(|transport| transport.poll_flush(cx))
    }

    /// Ends the sending half.
    pub async fn shut_down(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_send(cx)).await?;
        poll_fn(|cx| self.write(|transport| transport.poll_shutdown(cx))).await
    }

    /// hyper asks several times for each message. Registering again each time would take a lock.
    #[inline]
    fn read(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (mut transport, mut reader) = (self.transport.borrow_mut(), self.reader.borrow_mut());
        let is_registered = reader.as_ref().is_some_and(|reader| reader.will_wake(cx.waker()));
        if self.is_awaiting.get() && is_registered && !transport::is_readable(&transport) {
            return Poll::Pending;
        }
        // Out of budget, a task is put off without being registered.
        let will_register = tokio::task::coop::has_budget_remaining();
        let read = Pin::new(&mut *transport).poll_read(cx, buf);
        self.is_awaiting.set(read.is_pending() && will_register);
        if !is_registered {
            *reader = Some(cx.waker().clone());
        }
        read
    }

    #[inline]
    fn write<T>(&self, write: impl FnOnce(Pin<&mut Transport>) -> Poll<T>) -> Poll<T> {
        let result = write(Pin::new(&mut *self.transport.borrow_mut()));
        let since = || self.blocked_since.get().unwrap_or_else(clock::steady);
        self.blocked_since.set(result.is_pending().then(since));
        result
    }
}

impl AsyncRead for WireIo {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (wire, before) = (&self.0, buf.filled().len());
        let mut unread = wire.unread.borrow_mut();
        if unread.is_empty() {
            ready!(wire.read(cx, buf))?;
        } else {
            let size = unread.len().min(buf.remaining());
            buf.put_slice(&unread[..size]);
            *unread = unread[size..].to_vec();
        }
        if let Some(tap) = &mut *wire.tap.borrow_mut() {
            tap.extend_from_slice(&buf.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WireIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (wire, size) = (&self.0, pieces.iter().map(|piece| piece.len()).sum::<usize>());
        let mut gathered = wire.gathered.borrow_mut();
        if wire.is_recording.replace(false) {
            pieces.iter().for_each(|piece| wire.recorded.borrow_mut().extend_from_slice(piece));
        }
        while size >= DIRECT_SIZE || gathered.len() >= GATHER_UP_TO {
            let all = std::iter::once(IoSlice::new(&gathered)).chain(pieces.iter().copied());
            let all = SmallVec::<[IoSlice<'_>; 4]>::from_iter(all);
            let written = ready!(wire.write(|transport| transport.poll_write_vectored(cx, &all)))?;
            drop(all);
            let of_pieces = written.saturating_sub(gathered.len());
            gathered.drain(..written - of_pieces);
            if of_pieces > 0 || written == 0 {
                return Poll::Ready(Ok(of_pieces));
            }
        }
        if gathered.is_empty() {
            *gathered = wire.outbox.buffers.borrow_mut().pop().unwrap_or_default();
            wire.writer.borrow_mut().clone_from(cx.waker());
            wire.outbox.wires.borrow_mut().push(Rc::clone(wire));
            wire.outbox.sender.take().into_iter().for_each(Waker::wake);
        }
        pieces.iter().for_each(|piece| gathered.extend_from_slice(piece));
        Poll::Ready(Ok(size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let is_with_outbox =
            self.0.blocked_since().is_none() && !self.0.gathered.borrow().is_empty();
        if is_with_outbox { Poll::Ready(Ok(())) } else { self.0.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_send(cx)
    }
}
