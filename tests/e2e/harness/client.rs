use std::net::SocketAddr;
use std::pin::Pin;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::PATIENCE;

/// One request on a connection of its own. Await it for the whole reply.
#[derive(Clone)]
pub struct Call {
    to: SocketAddr,
    from: u8,
    is_http2: bool,
    request: Request<Full<Bytes>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

/// `line` is a path, or a verb and a path.
pub fn call(to: SocketAddr, line: &str) -> Call {
    let (verb, path) = line.split_once(' ').unwrap_or(("GET", line));
    let request = Request::builder().method(verb).uri(path).header("host", "localhost");
    Call { to, from: 1, is_http2: false, request: request.body(Full::default()).unwrap() }
}

pub fn count(statuses: &[u16], status: u16) -> usize {
    statuses.iter().filter(|&&other| other == status).count()
}

async fn connect(to: SocketAddr, from: u8) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    if from != 1 {
        socket.bind(([127, 0, 0, from], 0).into()).unwrap();
    }
    let socket = socket.connect(to).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

impl Call {
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        if name == "host" {
            self.request.headers_mut().remove(name);
        }
        self.request.headers_mut().append(name, value.parse().unwrap());
        self
    }

    pub fn key(self, key: &str) -> Self {
        self.header("x-api-key", key)
    }

    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        *self.request.body_mut() = Full::new(body.into());
        self
    }

    /// Sends it from 127.0.0.`host`.
    pub fn from(self, host: u8) -> Self {
        Self { from: host, ..self }
    }

    pub fn http2(self) -> Self {
        Self { is_http2: true, ..self }
    }

    /// The response, as soon as its head has come.
    pub async fn open(mut self) -> hyper::Result<Response<Incoming>> {
        let socket = TokioIo::new(connect(self.to, self.from).await);
        if self.is_http2 {
            let host = self.request.headers_mut().remove("host").unwrap();
            *self.request.uri_mut() =
                format!("http://{}{}", host.to_str().unwrap(), self.request.uri()).parse().unwrap();
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
            tokio::spawn(connection);
            return sender.send_request(self.request).await;
        }
        let (mut sender, connection) = http1::handshake(socket).await?;
        tokio::spawn(connection);
        sender.send_request(self.request).await
    }

    pub async fn status(self) -> u16 {
        self.await.status
    }

    pub fn spawn(self) -> JoinHandle<Reply> {
        tokio::spawn(self.into_future())
    }

    /// The statuses of so many, one after another.
    pub async fn times(self, times: usize) -> Vec<u16> {
        let mut statuses = Vec::new();
        for _ in 0..times {
            statuses.push(self.clone().status().await);
        }
        statuses
    }

    /// How many of those get 200.
    pub async fn passes(self, times: usize) -> usize {
        count(&self.times(times).await, 200)
    }

    pub async fn at_once(self, times: usize) -> Vec<u16> {
        futures_util::future::join_all((0..times).map(|_| self.clone().status())).await
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = Pin<Box<dyn Future<Output = Reply> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (head, body) = timeout(PATIENCE, self.open()).await.unwrap().unwrap().into_parts();
            let body = timeout(PATIENCE, body.collect()).await.unwrap().unwrap().to_bytes();
            Reply {
                status: head.status.as_u16(),
                headers: head.headers,
                body: String::from_utf8_lossy(&body).into(),
            }
        })
    }
}

impl Reply {
    /// Empty if it is not there.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

/// A connection that sends exactly the bytes given.
pub struct Raw(pub TcpStream);

impl Raw {
    pub async fn open(to: SocketAddr, text: impl AsRef<[u8]>) -> Self {
        Self::open_from(to, 1, text).await
    }

    pub async fn open_from(to: SocketAddr, from: u8, text: impl AsRef<[u8]>) -> Self {
        let mut raw = Self(connect(to, from).await);
        raw.send(text).await;
        raw
    }

    pub async fn send(&mut self, text: impl AsRef<[u8]>) {
        self.0.write_all(text.as_ref()).await.unwrap();
    }

    /// Reads until `end` has come, or the connection closes.
    pub async fn read_to(&mut self, end: &str) -> String {
        let (mut text, mut buffer) = (String::new(), [0; 8192]);
        while end.is_empty() || !text.contains(end) {
            let Ok(size @ 1..) = timeout(PATIENCE, self.0.read(&mut buffer)).await.unwrap() else {
                break;
            };
            text += &String::from_utf8_lossy(&buffer[..size]);
        }
        text
    }

    /// Reads until the connection closes.
    pub async fn rest(&mut self) -> String {
        self.read_to("").await
    }
}
