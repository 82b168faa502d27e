//! Forwards byte streams through this server. The site selects the route; the content is not
//! inspected.

use std::sync::Arc;

use hansa_api::StreamResult;
use hansa_connection::open_stream;
use hansa_model::RequestError;
use hansa_site::{Route, RouteRequest};
use hansa_transport::{Stream, frames};

use crate::commands::serve_relayed_command;
use crate::error::ConflictError;
use crate::run::Server;

/// Opens a stream to the next hop. Returns once every later hop has accepted it.
pub(crate) async fn open_next_hop(
    server: &Server,
    request: RouteRequest,
) -> Result<Stream, RequestError> {
    open_route(server, server.engine.resolve_route(request).await?).await
}

async fn open_route(server: &Server, route: Route) -> Result<Stream, RequestError> {
    match route {
        Route::Command(_) => Err(ConflictError::NoNextHop.into()),
        Route::Agent(node, header) => {
            let unreachable_error = RequestError::from_unreachable_node(node.as_str());
            open_stream(server.agents.get(&node), unreachable_error, &header).await
        }
        Route::Peer(site, header) => {
            let unreachable_error = RequestError::from_unreachable_site(site.as_str());
            open_stream(server.peers.get(&site), unreachable_error, &header).await
        }
    }
}

/// Forwards a stream opened by an agent or a peer.
pub(crate) async fn forward_stream(server: Arc<Server>, request: RouteRequest, mut stream: Stream) {
    let next_hop = match server.engine.resolve_route(request).await {
        Ok(Route::Command(caller)) => return serve_relayed_command(server, caller, stream).await,
        Ok(route) => open_route(&server, route).await,
        Err(error) => Err(error),
    };
    let response: StreamResult = next_hop.as_ref().map(drop).map_err(RequestError::clone);
    if let (Ok(()), Ok(mut next_hop)) =
        (frames::write_frame(&mut stream, &response).await, next_hop)
    {
        let _ = frames::splice_streams(&mut stream, &mut next_hop).await;
    }
}
