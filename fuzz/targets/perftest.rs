#![no_main]

rucx_fuzz::target!(rucx_perftest::fuzz::PERFTEST);
