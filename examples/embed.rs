//! Embeds the proxy, with a handler written in Rust.
//!
//! Run `cargo run --example embed -- http://127.0.0.1:3000`, and call the address that it prints.

use sluicegate::bytes::Bytes;
use sluicegate::http::Response;
use sluicegate::{Builder, Rejection, StartError};

/// Tells people in words, and leaves programs the status and the headers.
fn apologise(rejection: &Rejection<'_>) -> Response<Bytes> {
    let seconds = rejection.retry_after.map_or(0, |wait| wait.as_secs() + 1);
    let text = format!("{} is busy. Please come back in {seconds} s.\n", rejection.service);
    let mut response = Response::new(text.into());
    *response.status_mut() = rejection.status;
    response
}

fn main() -> Result<(), StartError> {
    let upstream = std::env::args().nth(1).unwrap_or_else(|| "http://127.0.0.1:3000".into());
    let server = Builder::from_yaml(&format!(
        "
        listen: 127.0.0.1:0
        admin: off
        services:
          shop:
            upstream: {upstream}
            limits:
              visits: {{ key: ip, rate: 3/min, handler: apologise }}
        "
    ))
    .handler("apologise", apologise)
    .handle_signals()
    .start()?;
    println!("listening on http://{}", server.addresses()[0]);
    server.wait();
    Ok(())
}
