#![no_main]

rucx_fuzz::target!(rucx_info::DOCTOR);
