//! The handle through which async tasks submit work to the engine and wait for results.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};

use hansa_api::{OperatorRequest, RpcResult};
use hansa_model::{Caller, RequestError};
use hansa_replica::{MembershipChange, ReplicaId};
use hansa_site::{RequestId, Route, RouteRequest, SiteEvent};
use hansa_transport::{Connection, ConnectionError, MessageReceiver};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, oneshot};

use super::Engine;

/// Maximum number of messages from one connection queued for the engine. At the limit, the
/// connection is not read.
const MAX_QUEUED_MESSAGES_PER_CONNECTION: usize = 128;

pub(crate) type EngineTask = Box<dyn FnOnce(&mut Engine) + Send>;

type ResultSender<T> = oneshot::Sender<Result<T, RequestError>>;

pub(super) enum PendingRequest {
    Response(oneshot::Sender<RpcResult>),
    Route(ResultSender<Route>),
    MembershipChange(ResultSender<ReplicaId>),
}

/// The task queue is unbounded, because each user and each connection is limited before reaching
/// it.
pub(crate) struct EngineHandle {
    task_sender: Sender<EngineTask>,
    next_request_id: AtomicU64,
}

impl EngineHandle {
    pub fn new() -> (Self, Receiver<EngineTask>) {
        let (task_sender, task_receiver) = mpsc::channel();
        (Self { task_sender, next_request_id: AtomicU64::new(0) }, task_receiver)
    }

    /// Queues `task` for the engine thread. Does nothing once the engine has stopped.
    pub fn submit_task(&self, task: impl FnOnce(&mut Engine) + Send + 'static) {
        let _ = self.task_sender.send(Box::new(task));
    }

    pub fn submit_event(&self, event: SiteEvent) {
        self.submit_task(|engine| engine.handle_event(event));
    }

    /// Runs `task` on the engine thread and returns its result without waiting for a log commit.
    pub async fn run_task<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Engine) -> Result<T, RequestError> + Send + 'static,
    ) -> Result<T, RequestError> {
        let (sender, result_receiver) = oneshot::channel();
        self.submit_task(|engine| drop(sender.send(task(engine))));
        result_receiver.await.unwrap_or(Err(RequestError::NoLeader))
    }

    /// Submits an event and waits for the site's response. Dropping the future cancels the request.
    pub async fn send_request(
        &self,
        build_event: impl FnOnce(RequestId) -> SiteEvent + Send + 'static,
    ) -> RpcResult {
        self.submit_and_wait(PendingRequest::Response, |engine, request_id| {
            engine.handle_event(build_event(request_id))
        })
        .await
    }

    pub async fn send_operator_request(
        &self,
        caller: &Caller,
        request: OperatorRequest,
    ) -> RpcResult {
        let caller = caller.clone();
        self.send_request(|request_id| SiteEvent::Operator {
            request_id,
            caller,
            operator_request: request,
        })
        .await
    }

    pub async fn resolve_route(&self, request: RouteRequest) -> Result<Route, RequestError> {
        self.submit_and_wait(PendingRequest::Route, |engine, request_id| {
            engine.handle_event(SiteEvent::Route { request_id, request })
        })
        .await
    }

    pub async fn change_membership(
        &self,
        change: MembershipChange,
    ) -> Result<ReplicaId, RequestError> {
        self.submit_and_wait(PendingRequest::MembershipChange, |engine, request_id| {
            engine.replica.change_members(request_id, change)
        })
        .await
    }

    async fn submit_and_wait<T: Send + 'static>(
        &self,
        wrap_sender: fn(ResultSender<T>) -> PendingRequest,
        task: impl FnOnce(&mut Engine, RequestId) + Send + 'static,
    ) -> Result<T, RequestError> {
        let request_id = RequestId(self.next_request_id.fetch_add(1, Ordering::Relaxed));
        let (sender, result_receiver) = oneshot::channel();
        self.submit_task(move |engine| {
            engine.executor.pending_requests.insert(request_id, wrap_sender(sender));
            task(engine, request_id);
        });
        let cancel_guard = CancelOnDrop(self, request_id);
        let result = result_receiver.await;
        std::mem::forget(cancel_guard);
        result.unwrap_or(Err(RequestError::NoLeader))
    }

    /// Forwards messages from `receiver` to the engine until the connection closes.
    pub async fn forward_messages<Out: 'static, In: DeserializeOwned + Send + 'static>(
        &self,
        connection: &Connection<Out>,
        mut receiver: MessageReceiver<In>,
        handler: impl FnOnce(&mut Engine, In) + Clone + Send + 'static,
    ) -> Result<Infallible, ConnectionError> {
        let semaphore = Arc::new(Semaphore::new(MAX_QUEUED_MESSAGES_PER_CONNECTION));
        loop {
            let permit = semaphore.clone().acquire_owned().await;
            let (message, connection, handler) =
                (receiver.receive().await?, connection.clone(), handler.clone());
            self.submit_task(move |engine| {
                // Discard a message that was still queued when its connection was revoked or
                // replaced.
                if !connection.is_closed() {
                    handler(engine, message);
                }
                drop(permit);
            });
        }
    }
}

struct CancelOnDrop<'a>(&'a EngineHandle, RequestId);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let request_id = self.1;
        self.0.submit_task(move |engine| {
            if engine.executor.pending_requests.remove(&request_id).is_some() {
                engine.handle_event(SiteEvent::Cancelled(request_id));
            }
        });
    }
}
