//! `ucx_info`. Its code is a library so that the fuzzer can link its parsers.

fn main() -> std::process::ExitCode {
    rucx_info::main()
}
