//! Stopping gracefully, and not starting twice.

use http_body_util::BodyExt;

use crate::harness::*;

#[tokio::test]
async fn sigterm_turns_unready_serves_on_and_lets_requests_finish() {
    let (mut proxy, upstream) = start("shutdown: { delay: 2s }\nlimits: { a: { concurrency: 2, wait: 25s, when: { path: /slot } } }").await;
    let streams = [
        proxy.call("/slot?drip").open().await.unwrap(),
        proxy.call("/slot?drip").http2().open().await.unwrap(),
    ];
    let waiter = proxy.call("/slot").spawn();
    let mut idle = proxy.raw("GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    proxy.until_metric("waiting", 1).await;

    proxy.signal("TERM");
    until(async || proxy.ask("/readyz").status().await == 503).await;
    assert_eq!(proxy.call("/").status().await, 200);
    assert_has(&waiter.await.unwrap().body, &["503", "shutting down"]);
    assert_has(&idle.rest().await, &["200 OK"]);
    until(async || tokio::net::TcpStream::connect(proxy.address()).await.is_err()).await;

    upstream.release(2);
    for stream in streams {
        assert!(stream.collect().await.unwrap().to_bytes().ends_with(b"end"));
    }
    assert!(proxy.exit().await.success());
}

#[tokio::test]
async fn requests_that_outlast_the_timeout_are_cut_and_the_exit_is_still_clean() {
    let (mut proxy, _upstream) = start("shutdown: { timeout: 200ms }").await;
    let stream = proxy.call("/?drip").open().await.unwrap();
    assert!(proxy.stop("TERM").await.success());
    assert!(stream.collect().await.is_err());
}

#[tokio::test]
async fn a_second_process_on_the_same_port_fails_clearly() {
    let (proxy, _upstream) = start(&format!("listen: {}", free_address())).await;
    let second = run(BINARY, &["run", proxy.file().to_str().unwrap()]).await;
    assert_eq!(second.status.code(), Some(1));
    assert_has(
        &String::from_utf8_lossy(&second.stderr),
        &[&format!("cannot listen on {}", proxy.address()), "another sluicegate"],
    );
}
