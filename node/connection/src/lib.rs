//! Connection code shared by servers and agents on top of the transport: handshake messages,
//! joining with a token, the agent's connection to its site, and the local command socket.

mod caller_cache;
mod caller_process;
mod join;
mod local;
mod node_identity;
mod relay;
mod server_connection;
pub mod wire;

pub use caller_cache::CallerCache;
pub use caller_process::inspect_caller_process;
pub use join::{JoinError, redeem_token};
pub use local::{
    ConnectionLimiter, ConnectionPermit, LocalSocket, reject_connection, reject_request,
};
pub use node_identity::{ServerConnectionError, has_joined, join_site};
pub use relay::{open_stream, relay_command};
pub use server_connection::{ServerConnection, ServerEvent};
