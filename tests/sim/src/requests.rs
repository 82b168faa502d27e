//! Simulated client requests. Each finds the leader and is retried until it gets a response.

use std::collections::BTreeMap;

use hansa_api::{OperatorRequest, RpcResult, UserRequest};
use hansa_model::{Caller, RequestError};
use hansa_site::{RequestId, SiteEvent};

use crate::simulator::{Simulator, parse_or_panic};

pub(crate) const OPERATOR: &str = "root";

#[derive(Default)]
pub(crate) struct PendingRequests {
    pending: BTreeMap<u64, PendingRequest>,
    /// Maps the id of each try to its pending request.
    tries: BTreeMap<RequestId, u64>,
}

struct PendingRequest {
    site: usize,
    build_event: Box<dyn Fn(RequestId) -> SiteEvent>,
    on_response: ResponseCallback,
}

type ResponseCallback = Box<dyn FnOnce(&mut Simulator, RpcResult)>;

impl PendingRequests {
    pub fn has_pending_at(&self, site: usize) -> bool {
        self.pending.values().any(|request| request.site == site)
    }

    pub fn cancel_site_requests(&mut self, site: usize) {
        self.pending.retain(|_, request| request.site != site);
    }
}

fn create_caller(name: &str) -> Caller {
    Caller::new(parse_or_panic(name), vec![parse_or_panic("users")])
}

impl Simulator {
    pub fn send_user_request(
        &mut self,
        site: usize,
        user: &str,
        request: UserRequest,
        on_response: impl FnOnce(&mut Self, RpcResult) + 'static,
    ) {
        let caller = create_caller(user);
        let build_event = move |request_id| SiteEvent::User {
            request_id,
            caller: caller.clone(),
            user_request: request.clone(),
        };
        self.send_request(site, build_event, on_response);
    }

    pub fn send_operator_request(
        &mut self,
        site: usize,
        request: OperatorRequest,
        on_response: impl FnOnce(&mut Self, RpcResult) + 'static,
    ) {
        let build_event = move |request_id| SiteEvent::Operator {
            request_id,
            caller: create_caller(OPERATOR),
            operator_request: request.clone(),
        };
        self.send_request(site, build_event, on_response);
    }

    pub fn send_request(
        &mut self,
        site: usize,
        build_event: impl Fn(RequestId) -> SiteEvent + 'static,
        on_response: impl FnOnce(&mut Self, RpcResult) + 'static,
    ) {
        if !self.sites[site].is_destroyed {
            let id = self.oracle.next_sequence_number();
            self.requests.pending.insert(
                id,
                PendingRequest {
                    site,
                    build_event: Box::new(build_event),
                    on_response: Box::new(on_response),
                },
            );
            self.try_request(id);
        }
    }

    fn try_request(&mut self, id: u64) {
        let request_id = RequestId(self.oracle.next_sequence_number());
        let Some(request) = self.requests.pending.get(&id) else { return };
        let (site, event) = (request.site, (request.build_event)(request_id));
        if let Some(server) = self.pick_leader(site) {
            self.requests.tries.insert(request_id, id);
            self.send_to_server(server, event);
        }
        self.schedule_event_after(300..=1000, move |simulator| simulator.try_request(id));
    }

    pub fn handle_response(&mut self, request_id: RequestId, response: RpcResult) {
        let id = self.requests.tries.remove(&request_id);
        let is_lost =
            self.is_fault_phase && self.sample_probability(self.scenario.fault_rates.lost);
        if is_lost || matches!(response, Err(RequestError::NoLeader)) {
            return self.increment_counter("requests retried");
        }
        if let Some(request) = id.and_then(|id| self.requests.pending.remove(&id)) {
            (request.on_response)(self, response);
        }
    }
}
