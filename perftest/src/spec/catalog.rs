//! The tests that `-t` can name, with the names, descriptions and windows of UCX 1.22.

/// The layer that a test calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Uct,
    Ucp,
}

/// The operation that a test repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    ActiveMessage,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
    Tag,
    TagSync,
    Stream,
}

impl Operation {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::Add | Self::FetchAdd | Self::Swap | Self::CompareSwap)
    }

    /// Whether the operation needs no matching call at its target.
    pub fn is_one_sided(self) -> bool {
        self.is_atomic() || matches!(self, Self::Put | Self::Get)
    }

    pub fn is_tagged(self) -> bool {
        matches!(self, Self::Tag | Self::TagSync)
    }
}

/// How the two sides take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Each message is answered by another. An iteration is a round trip.
    PingPong,
    /// The client issues every operation. An iteration is one operation.
    OneWay,
}

/// One test of the catalog.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    pub name: &'static str,
    pub api: Api,
    pub operation: Operation,
    pub traffic: Traffic,
    /// Operations in flight, unless `-O` says otherwise.
    pub window: usize,
    pub description: &'static str,
}

impl Kind {
    pub fn named(name: &str) -> Option<&'static Kind> {
        KINDS.iter().find(|kind| kind.name == name)
    }

    /// Whether an operation's time includes waiting for an answer. If not, it is an overhead.
    pub fn measures_latency(&self) -> bool {
        self.description.contains("latency")
    }

    pub fn messages_per_iteration(&self) -> u64 {
        match self.traffic {
            Traffic::PingPong => 2,
            Traffic::OneWay => 1,
        }
    }
}

#[rustfmt::skip]
pub const KINDS: &[Kind] = {
    use {Api::*, Operation::*, Traffic::*};
    const fn kind(
        name: &'static str, api: Api, operation: Operation, traffic: Traffic, window: usize,
        description: &'static str,
    ) -> Kind {
        Kind { name, api, operation, traffic, window, description }
    }
    &[
        kind("am_lat",       Uct, ActiveMessage, PingPong, 1,  "active message latency"),
        kind("put_lat",      Uct, Put,           PingPong, 1,  "put latency"),
        kind("add_lat",      Uct, Add,           PingPong, 1,  "atomic add latency"),
        kind("get",          Uct, Get,           OneWay,   1,  "get latency / bandwidth / message rate"),
        kind("fadd",         Uct, FetchAdd,      OneWay,   1,  "atomic fetch-and-add latency / rate"),
        kind("swap",         Uct, Swap,          OneWay,   1,  "atomic swap latency / rate"),
        kind("cswap",        Uct, CompareSwap,   OneWay,   1,  "atomic compare-and-swap latency / rate"),
        kind("am_bw",        Uct, ActiveMessage, OneWay,   1,  "active message bandwidth / message rate"),
        kind("put_bw",       Uct, Put,           OneWay,   32, "put bandwidth / message rate"),
        kind("get_bw",       Uct, Get,           OneWay,   32, "get bandwidth / message rate"),
        kind("add_mr",       Uct, Add,           OneWay,   1,  "atomic add message rate"),
        kind("tag_lat",      Ucp, Tag,           PingPong, 1,  "tag match latency"),
        kind("tag_bw",       Ucp, Tag,           OneWay,   32, "tag match bandwidth"),
        kind("tag_sync_lat", Ucp, TagSync,       PingPong, 1,  "tag sync match latency"),
        kind("tag_sync_bw",  Ucp, TagSync,       OneWay,   32, "tag sync match bandwidth"),
        kind("ucp_put_lat",  Ucp, Put,           PingPong, 1,  "put latency"),
        kind("ucp_put_bw",   Ucp, Put,           OneWay,   32, "put bandwidth"),
        kind("ucp_get",      Ucp, Get,           OneWay,   1,  "get latency / bandwidth / message rate"),
        kind("ucp_add",      Ucp, Add,           OneWay,   1,  "atomic add bandwidth / message rate"),
        kind("ucp_fadd",     Ucp, FetchAdd,      OneWay,   1,  "atomic fetch-and-add latency / bandwidth / rate"),
        kind("ucp_swap",     Ucp, Swap,          OneWay,   1,  "atomic swap latency / bandwidth / rate"),
        kind("ucp_cswap",    Ucp, CompareSwap,   OneWay,   1,  "atomic compare-and-swap latency / bandwidth / rate"),
        kind("stream_bw",    Ucp, Stream,        OneWay,   1,  "stream bandwidth"),
        kind("stream_lat",   Ucp, Stream,        PingPong, 1,  "stream latency"),
        kind("ucp_am_lat",   Ucp, ActiveMessage, PingPong, 1,  "am latency"),
        kind("ucp_am_bw",    Ucp, ActiveMessage, OneWay,   32, "am bandwidth / message rate"),
    ]
};
