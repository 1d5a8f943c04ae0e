//! Refusals explain themselves.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn the_default_refusal_names_every_limit_and_the_longest_wait() {
    let (proxy, _upstream) = start(
        "
        rate_limit_headers: both
        limits:
          minute: { key: ip, rate: 2/min }
          hour: { key: header.x-api-key, rate: 2/h, algorithm: fixed_window }
          roomy: { rate: 100/h }",
    )
    .await;
    let first = proxy.call("/").key("secret").await;
    assert_eq!(first.header("ratelimit-policy"), r#""minute";q=2;w=60, "hour";q=2;w=3600"#);
    assert_eq!(first.header("ratelimit"), r#""minute";r=1;t=30, "hour";r=1;t=3600"#);
    assert_eq!(
        ["limit", "remaining", "reset"].map(|name| first.header(&format!("x-ratelimit-{name}"))),
        ["2", "1", "30"]
    );

    proxy.call("/").key("secret").await;
    let refused = proxy.call("/").key("secret").await;
    assert_eq!((refused.status, refused.header("content-type")), (429, "application/problem+json"));
    assert!((3590..=3600).contains(&refused.header("retry-after").parse::<u32>().unwrap()));
    assert_eq!(refused.json()["violated-policies"], json!(["minute", "hour"]));
    assert!(!format!("{refused:?}").contains("secret"));
}

#[tokio::test]
async fn the_status_tells_whose_limit_it_is_and_zero_has_no_retry_after() {
    for (limit, status, retry_after) in [
        ("concurrency: 0", 503, ""),
        ("concurrency: 1", 503, "1"),
        ("concurrency: 1, key: ip", 429, "1"),
        ("rate: 0/s", 429, ""),
        ("bandwidth: 0B/s", 429, ""),
    ] {
        let (proxy, _upstream) = start(&format!("limits: {{ a: {{ {limit} }} }}")).await;
        let _held = proxy.call("/?drip").open().await;
        let refused = proxy.call("/").await;
        assert_eq!(
            (refused.status, refused.header("retry-after")),
            (status, retry_after),
            "{limit}"
        );
    }
}

#[tokio::test]
async fn handlers_answer_with_their_own_response_or_from_a_fallback() {
    let fallback = Upstream::start().await;
    let (proxy, upstream) = start(&format!(r#"
        services:
          api:
            upstream: UPSTREAM
            methods:
              - {{ name: Text, route: /text, limits: {{ a: {{ rate: 1/h, handler: busy }} }} }}
              - {{ name: Stale, route: /stale, limits: {{ a: {{ rate: 1/h, handler: stale }} }} }}
              - {{ name: Status, route: /status, limits: {{ a: {{ rate: 0/h, handler: teapot }} }} }}
        handlers:
          busy:
            status: 200
            headers: {{ content-type: application/json, x-by: '{{{{service}}}}.{{{{ method }}}}' }}
            body: '{{"wait":{{"s":{{{{retry_after}}}}}},"limit":"{{{{limit}}}}"}}'
          stale: {{ upstream: '{}', headers: {{ x-stale: 'yes' }} }}
          teapot: {{ status: 418 }}"#, fallback.url())).await;
    proxy.call("/text").await;
    let busy = proxy.call("/text").await;
    assert_eq!(
        (busy.status, busy.header("content-type"), busy.header("x-by")),
        (200, "application/json", "api.Text")
    );
    assert_eq!(
        busy.json(),
        json!({ "wait": { "s": busy.header("retry-after").parse::<u32>().unwrap() }, "limit": "a" })
    );

    proxy.call("/stale").await;
    let stale = proxy.call("POST /stale?echo").body("sent").await;
    assert_eq!((stale.status, stale.header("x-stale"), &*stale.body), (200, "yes", "sent"));
    assert_eq!((upstream.hits(), fallback.hits(), proxy.metric("limited_total").await), (2, 1, 2));

    let teapot = proxy.call("/status").await;
    assert_eq!((teapot.status, &teapot.json()["violated-policies"]), (418, &json!(["a"])));
}

#[tokio::test]
async fn the_log_handler_logs_the_first_refusal_and_then_summaries() {
    let (proxy, _upstream) = start("limits: { a: { rate: 0/s, handler: log } }").await;
    proxy.call("/").at_once(100).await;
    let total = || {
        let log = proxy.log();
        let counts = log.lines().filter_map(|line| {
            line.split("refused ").nth(1)?.split(' ').next().map(|n| n.parse().unwrap_or(1))
        });
        counts.fold((0, 0), |(lines, total), count: u32| (lines + 1, total + count))
    };
    until(async || total().1 == 100).await;
    assert!(total().0 < 10, "{}", proxy.log());
}

#[tokio::test]
async fn a_client_that_is_still_uploading_reads_its_refusal() {
    let (proxy, _upstream) = start("limits: { a: { rate: 0/s } }").await;
    let body = vec![0; 32 << 20];
    let mut client = proxy
        .raw(format!("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", body.len()))
        .await;
    client.send(&body).await;
    assert_has(&client.read_to("}").await, &["HTTP/1.1 429"]);
    assert_eq!(proxy.call("POST /").http2().body(body).status().await, 429);

    let mut polite = proxy
        .raw("POST / HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n")
        .await;
    assert!(polite.read_to("}").await.starts_with("HTTP/1.1 429"));
}

#[tokio::test]
async fn listed_pages_may_read_the_proxys_own_replies() {
    let yaml = "cors: { origins: 'https://app.example.com' }\nlimits: { a: { rate: 1/h } }";
    let proxy = Proxy::start(yaml, &format!("http://{}", free_address())).await;
    for (origin, status, is_allowed) in [
        ("https://app.example.com", 502, true),
        ("https://app.example.com", 429, true),
        ("https://other.example", 429, false),
    ] {
        let reply = proxy.call("/").header("origin", origin).await;
        assert_eq!(
            (reply.status, reply.header("access-control-allow-origin") == origin),
            (status, is_allowed)
        );
        assert_eq!(
            reply.header("access-control-expose-headers").contains("retry-after, ratelimit"),
            is_allowed
        );
    }
}
