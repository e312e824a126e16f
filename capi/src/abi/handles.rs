//! The opaque types that handles point to. Each stands for an object of the library's.

/// The bytes of a worker's address.
pub struct ucp_address;

/// Settings.
pub struct ucp_config;

/// A client that waits for an answer.
pub struct ucp_conn_request;

/// A context.
pub struct ucp_context;

/// An endpoint.
pub struct ucp_ep;

/// A listener.
pub struct ucp_listener;

/// A region.
pub struct ucp_mem;

/// A message that a probe has found.
pub struct ucp_recv_desc;

/// The right to access a peer's region.
pub struct ucp_rkey;

/// A worker.
pub struct ucp_worker;

/// An endpoint: the way from one worker to another.
pub type ucp_ep_h = *mut ucp_ep;
