#![no_main]

rucx_fuzz::target!(ucp::fuzz::SETTINGS);
