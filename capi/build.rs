//! Names the library as UCX's is named. It has a thread and an exit handler, so it is never unloaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0,-z,nodelete");
}
