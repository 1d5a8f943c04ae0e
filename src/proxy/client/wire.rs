//! A socket that hyper only borrows, so that the connection's task can time it, park it, gather
//! its writes and close it with care.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;

use crate::limit::Micros;
use crate::pace::clock;
use crate::proxy::transport::Transport;

/// Gathered writes go out at this size, whether or not more would follow.
const CORK_SIZE: usize = 64 << 10;
/// A write this large is not worth copying.
const DIRECT_SIZE: usize = 8 << 10;
/// A client that sends nothing for this long has had its chance to read the last response.
const LINGER_QUIET: Duration = Duration::from_secs(2);

pub(in crate::proxy) struct Wire {
    transport: RefCell<Transport>,
    /// Read from the socket, and not yet by hyper.
    unread: RefCell<Vec<u8>>,
    /// A copy of the HTTP/1 head being read.
    head: RefCell<Vec<u8>>,
    head_copy: Cell<HeadCopy>,
    /// Gathered writes, once corked.
    cork: RefCell<Option<Vec<u8>>>,
    blocked_since: Cell<Option<Micros>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HeadCopy {
    Never,
    Paused,
    On,
}

/// The wire as a stream. Shutting it down only flushes: the connection's task closes it.
pub(in crate::proxy) struct WireIo(pub Rc<Wire>);

impl Wire {
    pub fn new(transport: Transport) -> Rc<Self> {
        let (unread, head, cork, blocked_since) = Default::default();
        Rc::new(Self {
            transport: transport.into(),
            unread,
            head,
            head_copy: HeadCopy::On.into(),
            cork,
            blocked_since,
        })
    }

    pub fn starts_with(&self, prefix: &[u8]) -> bool {
        self.unread.borrow().starts_with(prefix)
    }

    /// Whether too little has come to tell if it starts with `prefix`.
    pub fn has_only_part_of(&self, prefix: &[u8]) -> bool {
        let unread = self.unread.borrow();
        unread.len() < prefix.len() && prefix.starts_with(&unread)
    }

    /// Reads ahead. False at the end of the stream.
    pub fn poll_fill(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut space = ReadBuf::uninit(&mut space);
        let read = ready!(Pin::new(&mut *self.transport.borrow_mut()).poll_read(cx, &mut space));
        self.unread.borrow_mut().extend_from_slice(space.filled());
        Poll::Ready(read.is_ok() && !space.filled().is_empty())
    }

    /// Takes back what hyper read but did not use, and frees the buffers.
    pub fn park(&self, unused: &[u8]) {
        self.unread.replace_with(|unread| [unused, unread].concat());
        self.head.take();
    }

    /// Starts copying what is read, for [`Self::take_head`].
    #[inline]
    pub fn expect_head(&self) {
        if self.head_copy.get() == HeadCopy::Paused {
            self.head_copy.set(HeadCopy::On);
        }
    }

    /// Forgets the head just read. For a chunked request with this verb, tells whether it also had
    /// a Content-Length, which hyper drops without a word.
    #[inline]
    pub fn take_head(&self, chunked_verb: Option<&str>) -> bool {
        if self.head_copy.get() != HeadCopy::On {
            return false;
        }
        self.head_copy.set(HeadCopy::Paused);
        let mut head = self.head.borrow_mut();
        let had_length = chunked_verb.is_some_and(|verb| {
            let lines = head.trim_ascii_start().split(|&byte| byte == b'\n');
            let mut names = lines
                .take_while(|line| !line.trim_ascii().is_empty())
                .filter_map(|line| line.get(..15));
            head.trim_ascii_start().starts_with(verb.as_bytes())
                && names.any(|name| name.eq_ignore_ascii_case(b"content-length:"))
        });
        head.clear();
        had_length
    }

    /// Since when the peer has taken nothing of what there is to write.
    #[inline]
    pub fn blocked_since(&self) -> Option<Micros> {
        self.blocked_since.get()
    }

    /// From now on writes are gathered until [`Self::poll_uncork`]. The h2 crate flushes after
    /// nearly every frame, which would cost a system call each.
    pub fn cork(&self) {
        self.head_copy.set(HeadCopy::Never);
        self.cork.replace(Some(Vec::new()));
    }

    /// Sends what was gathered.
    pub fn poll_uncork(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut cork = self.cork.borrow_mut();
        while let Some(gathered) = cork.as_mut().filter(|gathered| !gathered.is_empty()) {
            let written = ready!(self.write(|transport| transport.poll_write(cx, gathered)))?;
            gathered.drain(..written);
        }
        self.write(|transport| transport.poll_flush(cx))
    }

    #[inline]
    fn write<T>(&self, write: impl FnOnce(Pin<&mut Transport>) -> Poll<T>) -> Poll<T> {
        let result = write(Pin::new(&mut *self.transport.borrow_mut()));
        let since = || self.blocked_since.get().unwrap_or_else(clock::steady);
        self.blocked_since.set(result.is_pending().then(since));
        result
    }

    /// Ends the sending half.
    pub async fn shut_down(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_uncork(cx)).await?;
        poll_fn(|cx| self.write(|transport| transport.poll_shutdown(cx))).await
    }

    /// Sends `last_words` and closes. With `linger`, first reads what the client still sends, for
    /// up to that long: closing with bytes unread resets the connection, and can cost the client
    /// a response that it has not read yet.
    pub async fn close(self: &Rc<Self>, last_words: &[u8], linger: Option<Duration>) {
        let mut stream = WireIo(Rc::clone(self));
        self.head_copy.set(HeadCopy::Never);
        let _ = timeout(linger.unwrap_or(LINGER_QUIET), async {
            stream.write_all(last_words).await?;
            self.shut_down().await?;
            let mut sink = vec![0; if linger.is_some() { 32 << 10 } else { 0 }];
            while linger.is_some() && timeout(LINGER_QUIET, stream.read(&mut sink)).await?? > 0 {}
            io::Result::Ok(())
        })
        .await;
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
            ready!(Pin::new(&mut *wire.transport.borrow_mut()).poll_read(cx, buf))?;
        } else {
            let size = unread.len().min(buf.remaining());
            buf.put_slice(&unread[..size]);
            *unread = unread[size..].to_vec();
        }
        if wire.head_copy.get() == HeadCopy::On {
            wire.head.borrow_mut().extend_from_slice(&buf.filled()[before..]);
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
        let wire = &self.0;
        let size: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut cork = wire.cork.borrow_mut();
        let Some(gathered) = cork.as_mut() else {
            return wire.write(|transport| transport.poll_write_vectored(cx, pieces));
        };
        while size >= DIRECT_SIZE || gathered.len() >= CORK_SIZE {
            let all = std::iter::once(IoSlice::new(gathered)).chain(pieces.iter().copied());
            let all = smallvec::SmallVec::<[IoSlice<'_>; 4]>::from_iter(all);
            let written = ready!(wire.write(|transport| transport.poll_write_vectored(cx, &all)))?;
            drop(all);
            let of_pieces = written.saturating_sub(gathered.len());
            gathered.drain(..written - of_pieces);
            if of_pieces > 0 || written == 0 {
                return Poll::Ready(Ok(of_pieces));
            }
        }
        pieces.iter().for_each(|piece| gathered.extend_from_slice(piece));
        Poll::Ready(Ok(size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.0.cork.borrow().is_some() {
            return Poll::Ready(Ok(()));
        }
        self.0.write(|transport| transport.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_uncork(cx)
    }
}
