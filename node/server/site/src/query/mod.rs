//! Read-only requests.

mod dashboard;
mod list;
mod problems;
mod route;
mod status;
mod views;

use crate::context::LeaderContext;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::Origin;

/// Read-only access to the context and to every component.
pub(crate) struct QueryView<'a> {
    context: &'a LeaderContext<'a>,
    origin: &'a Origin,
    executor: &'a Executor,
    federation: &'a Federation,
}

impl<'a> QueryView<'a> {
    pub fn new(
        context: &'a LeaderContext<'a>,
        origin: &'a Origin,
        executor: &'a Executor,
        federation: &'a Federation,
    ) -> Self {
        Self { context, origin, executor, federation }
    }
}
