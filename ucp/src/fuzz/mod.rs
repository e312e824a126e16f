//! What must hold of the protocols' headers and of the settings, whatever their bytes. The fuzzer
//! and the seeded property tests call the same checks.

mod settings;
pub(crate) mod wire;

/// A check that panics at what must not happen, and some valid inputs to start from.
pub type Target = (fn(&[u8]), fn() -> Vec<Vec<u8>>);

/// The protocols' envelopes and control messages.
pub const PROTOCOL: Target = (wire::check, wire::samples);
/// A `ucx.conf`, with the settings of every layer.
pub const SETTINGS: Target = (settings::check, settings::samples);
