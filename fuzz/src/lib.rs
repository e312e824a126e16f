//! Turns a check and its samples, which live beside their parser, into a program of libFuzzer.

/// Puts the samples in the folder that `RUCX_FUZZ_CORPUS` names, before libFuzzer reads it.
pub fn sow(samples: fn() -> Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("RUCX_FUZZ_CORPUS") else { return };
    for (number, sample) in samples().iter().enumerate() {
        let path = std::path::Path::new(&corpus).join(format!("sample-{number}"));
        std::fs::write(path, sample).expect("cannot write a sample");
    }
}

/// Defines the program.
#[macro_export]
macro_rules! target {
    ($target:expr) => {
        libfuzzer_sys::fuzz_target!(init: $crate::sow($target.1), |bytes: &[u8]| $target.0(bytes));
    };
}
