//! The first byte chooses a parser. What must hold for each is in `src/fuzzing.rs`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sluicegate::fuzzing::check(input));
