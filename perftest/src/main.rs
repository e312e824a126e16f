//! `ucx_perftest`. Its code is a library so that the fuzzer can link its parsers.

fn main() {
    rucx_perftest::main();
}
