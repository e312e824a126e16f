#![no_main]

rucx_fuzz::target!(uct::fuzz::PROBE);
