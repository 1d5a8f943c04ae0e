//! What the tests share. Every wait is for a condition, and is bounded.

mod client;
mod proxy;
mod redis;
mod tls;
mod upstream;

use std::net::SocketAddr;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use client::{Call, Raw, Reply, call, count};
pub use proxy::Proxy;
pub use redis::Redis;
pub use tls::Authority;
pub use upstream::Upstream;

pub const BINARY: &str = env!("CARGO_BIN_EXE_sluicegate");
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn until(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let caller = std::panic::Location::caller();
    async move {
        let started = Instant::now();
        while !condition().await {
            assert!(started.elapsed() < PATIENCE, "the condition at {caller} never held");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// An address that nothing listens on. It is below the range that the kernel hands out, so only
/// a test that asked for it will bind it.
pub fn free_address() -> SocketAddr {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates =
        (0..1000).map(|_| 11_000 + (std::process::id() * 211 + NEXT.fetch_add(1, Relaxed)) % 9_000);
    let mut addresses = candidates.map(|port| SocketAddr::from(([127, 0, 0, 1], port as u16)));
    addresses.find(|address| std::net::TcpListener::bind(address).is_ok()).unwrap()
}

/// Runs a program to its end.
pub async fn run(program: &str, arguments: &[&str]) -> Output {
    let mut command = tokio::process::Command::new(program);
    let output =
        tokio::time::timeout(PATIENCE, command.args(arguments).kill_on_drop(true).output());
    output
        .await
        .unwrap()
        .unwrap_or_else(|error| panic!("cannot run {program} (see scripts/test): {error}"))
}

/// What a program that succeeds prints.
pub async fn stdout(program: &str, arguments: &[&str]) -> String {
    let output = run(program, arguments).await;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{program}: {text}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    text
}

pub fn signal(pid: u32, name: &str) {
    assert!(
        Command::new("kill")
            .args([format!("-{name}"), pid.to_string()])
            .status()
            .unwrap()
            .success()
    );
}

/// An upstream, and a proxy in front of it. `yaml` has `UPSTREAM` for its URL; if it has no
/// `services`, it gets one named `api`.
pub async fn start(yaml: &str) -> (Proxy, Upstream) {
    let upstream = Upstream::start().await;
    (Proxy::start(yaml, &upstream.url()).await, upstream)
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}
