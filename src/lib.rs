//! An HTTP reverse proxy that enforces limits.
mod limit;
mod pace;
mod config;
mod observe;
mod store;
mod admission;
mod rules;
mod proxy;

/// Settings that make a property test repeat exactly.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
