//! The proxy's own small requests: health probes and key sets.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::endpoint::{Endpoint, EndpointId};
use crate::config::JwtKeys;
use crate::proxy::headers::{self, Wishes};
use crate::rules::Verifier;

const MAX_BODY: usize = 1 << 20;
const KEYS_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives a verifier the keys at its URL, if it has one.
pub(crate) async fn fetch_keys(verifier: &Verifier) -> Result<(), String> {
    let JwtKeys::Url(origin, uri) = &verifier.settings.keys else { return Ok(()) };
    let endpoint =
        Endpoint::new(EndpointId { origin: origin.clone(), ca_pem: None, health: None })?;
    let fetched =
        get(&endpoint, uri, KEYS_TIMEOUT).await.and_then(|response| match response.status() {
            status if status.is_success() => {
                verifier.set_keys(&String::from_utf8_lossy(response.body()))
            }
            status => Err(format!("it answers {status}")),
        });
    fetched.map_err(|cause| format!("cannot fetch the JWKS from {origin}: {cause}"))
}

/// One GET, on a connection of its own.
pub(super) async fn get(
    endpoint: &Endpoint,
    uri: &Uri,
    patience: Duration,
) -> Result<Response<Bytes>, String> {
    let http2 = endpoint.http2_scheme(false);
    let stream =
        TokioIo::new(endpoint.dial(http2.is_some(), patience).await.map_err(|(_, why)| why)?);
    let exchange = async {
        let mut request = Request::get(uri)
            .header(header::USER_AGENT, "sluicegate")
            .body(Empty::<Bytes>::new())?;
        headers::address(&mut request, &endpoint.host, &Wishes::default(), http2.clone());
        // Dropping this ends the connection.
        let mut driver = tokio::task::JoinSet::new();
        let response = if http2.is_some() {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
            driver.spawn(connection);
            sender.send_request(request).await?
        } else {
            let (mut sender, connection) = http1::handshake(stream).await?;
            driver.spawn(connection);
            sender.send_request(request).await?
        };
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await?.to_bytes();
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Response::from_parts(head, body))
    };
    let response =
        tokio::time::timeout(patience, exchange).await.map_err(|_| "it did not answer in time")?;
    response.map_err(|error| error.to_string())
}
