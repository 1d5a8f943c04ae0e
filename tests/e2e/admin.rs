//! The admin port, events and the access log.

use serde_json::{Value, json};

use crate::harness::*;

const SECRETS: &str = "
    access_log: access.log
    limits: { a: { key: header.x-api-key, rate: 1/h, handler: log } }
    services:
      api: { upstream: UPSTREAM, methods: [{ name: Reset, route: '/reset/{token}' }] }
      quiet: { prefix: /quiet, upstream: UPSTREAM, events: off }";

#[tokio::test]
async fn metrics_pass_promtool_and_start_at_zero() {
    let (proxy, _upstream) = start(
        "
        limits: { a: { key: ip, concurrency: 3, wait: 1s }, b: { rate: 1/h, dry_run: true } }
        services:
          ab: { prefix: /1, upstream: UPSTREAM, methods: [{ name: c, route: /1 }] }
          a: { prefix: /2, upstream: UPSTREAM, methods: [{ name: bc, route: /2 }] }",
    )
    .await;
    assert_has(
        &proxy.ask("/metrics").await.body,
        &[
            r#"sluicegate_limited_total{service="ab",method="c",limit="a",reason="queue_full"} 0"#,
            r#"sluicegate_in_flight{service="",method="",limit="a"} 0"#,
            "process_resident_memory_bytes",
        ],
    );
    proxy.call("/1").times(2).await;
    proxy.call("/2").await;
    assert_eq!(proxy.metric(r#"requests_total service="ab" code="200""#).await, 2);
    proxy.write("scrape", proxy.ask("/metrics").await.body);
    stdout(
        "sh",
        &["-c", "promtool check metrics < \"$0\"", proxy.path("scrape").to_str().unwrap()],
    )
    .await;
    assert_eq!(
        (proxy.ask("/healthz").status().await, proxy.ask("/readyz").status().await),
        (200, 200)
    );
}

#[tokio::test]
async fn the_api_is_closed_to_other_sites_and_needs_its_token() {
    let (proxy, _upstream) = start("").await;
    for (name, value, status) in [
        ("origin", "http://localhost", 200),
        ("origin", "https://other.example", 403),
        ("sec-fetch-site", "cross-site", 403),
        ("host", "rebound.example", 403),
    ] {
        assert_eq!(
            proxy.ask("POST /api/reload").header(name, value).status().await,
            status,
            "{value}"
        );
    }
    proxy.reload("admin: { address: '127.0.0.1:0', token: open-sesame }").await;
    for path in [
        "/",
        "/api/events",
        "/api/limits",
        "/api/overview",
        "POST /api/reload",
        "POST /api/keys/reset",
    ] {
        assert_eq!(proxy.ask(path).header("authorization", "Bearer open").status().await, 401);
    }
    assert_eq!(
        proxy.ask("/api/limits").header("authorization", "Bearer open-sesame").status().await,
        200
    );
    assert_eq!(proxy.ask("/metrics").status().await, 200);

    let (public, _upstream) = start("admin: 0.0.0.0:0").await;
    assert_eq!(
        (public.ask("/api/limits").status().await, public.ask("/metrics").status().await),
        (403, 200)
    );
}

#[tokio::test]
async fn events_are_sampled_newest_first_and_errors_are_never_crowded_out() {
    let (proxy, _upstream) =
        start("events: { capacity: 5 }\nlimits: { a: { rate: 0/s, when: { path: /no } } }").await;
    for path in ["/0", "/1", "/2", "/3", "/4", "/5", "/6", "/no", "/bad?status=500"] {
        proxy.call(path).await;
    }
    proxy.raw("NOT HTTP\r\n\r\n").await.rest().await;
    let events = async |query: &str, field: &str| {
        let page = proxy.ask(&format!("/api/events?{query}")).await.json();
        (
            Value::from_iter(
                page["events"].as_array().unwrap().iter().map(|event| event[field].clone()),
            ),
            page,
        )
    };
    let (paths, page) = events("namespace=service&id=api&limit=2", "path").await;
    assert_eq!(paths, json!(["/4", "/3"]));
    assert_eq!(
        ["total", "last_minute_limited", "capacity", "window_seconds"].map(|name| &page[name]),
        [5, 4, 5, 60]
    );
    assert_eq!(
        events("status=error", "outcome").await.0,
        json!(["malformed", "admitted", "refused"])
    );
    assert_eq!(
        events("namespace=upstream&status=error", "outcome").await.0,
        json!(["failed", "skipped"])
    );
    assert_eq!(
        (
            proxy.ask("/api/events?id=nope").status().await,
            proxy.ask("/api/events?limit=x").status().await
        ),
        (404, 400)
    );
}

#[tokio::test]
async fn no_secret_reaches_anything_that_is_recorded() {
    let (proxy, _upstream) = start(SECRETS).await;
    let call = proxy
        .call("POST /reset/s3cret?token=s3cret")
        .key("s3cret")
        .header("cookie", "id=s3cret")
        .body("s3cret");
    assert_eq!(call.times(2).await, [200, 429]);
    proxy.call("/quiet;jsessionid=s3cret").await;
    until(async || proxy.read("access.log").lines().count() == 3).await;
    let mut recorded = proxy.log() + &proxy.read("access.log");
    for path in [
        "/metrics",
        "/api/events",
        "/api/events?namespace=upstream",
        "/api/limits",
        "/api/overview",
    ] {
        recorded += &proxy.ask(path).await.body;
    }
    assert!(!recorded.contains("s3cret"), "{recorded}");
    assert_eq!(proxy.ask("/api/events?id=quiet").await.json()["total"], 0);

    let line: Value =
        serde_json::from_str(proxy.read("access.log").lines().nth(1).unwrap()).unwrap();
    let fields = ["service", "method", "path", "outcome", "limit", "reason"]
        .map(|name| line[name].as_str().unwrap());
    assert_eq!(fields, ["api", "Reset", "/reset/{token}", "refused", "a", "exceeded"]);
    let inspected = proxy.keys("inspect", json!({ "limit": "a", "key": "s3cret" })).await.json();
    assert_eq!(line["keys"]["header.x-api-key"], inspected["fingerprint"]);
}

#[tokio::test]
async fn the_access_log_is_reopened_on_sighup() {
    let (mut proxy, _upstream) = start("access_log: access.log").await;
    proxy.call("/before").await;
    until(async || proxy.read("access.log").contains("/before")).await;
    std::fs::rename(proxy.path("access.log"), proxy.path("rotated.log")).unwrap();
    proxy.signal("HUP");
    proxy.until_logged("reloaded").await;
    proxy.call("/after").await;
    proxy.stop("TERM").await;
    assert!(
        proxy.read("access.log").contains("/after")
            && !proxy.read("rotated.log").contains("/after")
    );
}

#[tokio::test]
async fn a_full_or_stuck_log_drops_lines_and_slows_no_request() {
    let (proxy, upstream) = start("access_log: /dev/full").await;
    assert_eq!(proxy.call("/").passes(20).await, 20);
    proxy.until_metric("access_log_dropped_total", 20).await;

    let mut proxy =
        Proxy::prepare("access_log: pipe\nlimits: { a: { rate: 0/s } }", &upstream.url());
    stdout("mkfifo", &[proxy.path("pipe").to_str().unwrap()]).await;
    let _never_read =
        std::fs::File::options().read(true).write(true).open(proxy.path("pipe")).unwrap();
    proxy.launch().await;
    let report = stdout(
        "h2load",
        &["--h1", "-n90000", "-c4", "-m16", &format!("http://{}/", proxy.address())],
    )
    .await;
    assert_has(&report, &["90000 4xx"]);
    assert!(proxy.metric("access_log_dropped_total").await > 0);
}

#[tokio::test]
async fn keys_can_be_inspected_and_reset() {
    let (proxy, _upstream) = start("
        services:
          api:
            upstream: UPSTREAM
            limits: { a: { key: header.x-api-key, rate: 3/h }, pair: { key: [ip, verb], rate: 99/h } }
            methods: [{ name: Own, route: /own, limits: { a: { key: ip, rate: 9/h } } }]").await;
    assert_eq!(proxy.call("/").key("k").passes(4).await, 3);
    let question = json!({ "service": "api", "limit": "a", "key": "k" });
    let spent = proxy.keys("inspect", question.clone()).await.json();
    assert_eq!(spent["remaining"], 0);
    assert!((1190.0..=1200.0).contains(&spent["next_in_seconds"].as_f64().unwrap()));
    for (question, remaining) in [
        (json!({ "service": "api", "limit": "a", "fingerprint": spent["fingerprint"] }), 0),
        (json!({ "service": "api", "method": "Own", "limit": "a", "key": "127.0.0.1" }), 9),
        (json!({ "limit": "pair", "key": { "ip": "127.0.0.1", "verb": "get" } }), 96),
    ] {
        assert_eq!(proxy.keys("inspect", question).await.json()["remaining"], remaining);
    }
    assert_eq!(proxy.keys("inspect", json!({ "limit": "a", "key": "k" })).await.status, 400);
    assert_eq!(proxy.keys("inspect", json!({ "limit": "b" })).await.status, 404);

    let limits = proxy.ask("/api/limits").await.json();
    assert_eq!(["keys", "limited_last_minute"].map(|name| &limits["limits"][0][name]), [1, 1]);
    let reset = proxy.keys("reset", question).await.json();
    assert_eq!([&reset["remaining_before"], &reset["remaining"]], [0, 3]);
    assert_eq!(proxy.call("/").key("k").passes(4).await, 3);
}
