//! Leader-only state. It is not logged: a new leader rebuilds it from the replicated state.

mod dispatch;
mod user_requests;

use hansa_api::LoadSample;
use hansa_model::{ClockReading, TimestampMs};

use crate::context::{LeaderContext, LeaderContextState};
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::Origin;
use crate::peer_requests::PeerRequestTracker;
use crate::peers::compute_site_load;
use crate::query::QueryView;
use crate::replicated_state::ReplicatedState;
use crate::{RetryIntervals, SiteEnvironment, SiteOutput};

#[derive(Default)]
struct LeaderComponents {
    origin: Origin,
    executor: Executor,
    federation: Federation,
    peer_requests: PeerRequestTracker,
    load_samples: Vec<LoadSample>,
}

pub(crate) struct LeaderState {
    context_data: LeaderContextState,
    components: LeaderComponents,
}

/// Routes each event to the components that handle it. No other type has mutable access to all of
/// them.
pub(crate) struct Dispatcher<'a, 'context> {
    context: &'a mut LeaderContext<'context>,
    origin: &'a mut Origin,
    executor: &'a mut Executor,
    federation: &'a mut Federation,
    peer_requests: &'a mut PeerRequestTracker,
    load_samples: &'a mut Vec<LoadSample>,
}

impl LeaderState {
    pub fn new(
        state: &ReplicatedState,
        now: ClockReading,
        intervals: RetryIntervals,
        seed: u64,
    ) -> Self {
        Self {
            context_data: LeaderContextState::new(state, now, intervals, seed),
            components: LeaderComponents::default(),
        }
    }

    /// Runs `handler`, then drains the change queue and the loopback queue.
    pub fn run_handler(
        &mut self,
        state: &mut ReplicatedState,
        environment: &dyn SiteEnvironment,
        now: ClockReading,
        handler: impl FnOnce(&mut Dispatcher<'_, '_>),
    ) {
        let context = &mut self.context_data.borrow_context(state, environment, now);
        let LeaderComponents { origin, executor, federation, peer_requests, load_samples } =
            &mut self.components;
        let mut dispatcher =
            Dispatcher { context, origin, executor, federation, peer_requests, load_samples };
        handler(&mut dispatcher);
        dispatcher.process_pending_events();
    }

    pub fn take_outputs(&mut self) -> Vec<SiteOutput> {
        self.context_data.take_outputs()
    }

    pub fn get_next_wakeup(&self) -> Option<TimestampMs> {
        self.context_data.get_next_wakeup()
    }
}

/// The load sample count at which every second sample of the older half is dropped.
const MAX_LOAD_SAMPLES: usize = 720;

impl Dispatcher<'_, '_> {
    fn as_query_view(&self) -> QueryView<'_> {
        QueryView::new(self.context, self.origin, self.executor, self.federation)
    }

    fn sample_load(&mut self) {
        let load = compute_site_load(self.context, self.origin);
        let (ncpus, used_cpus, pending_count) = (load.ncpus, load.used_cpus, load.pending_count);
        let samples = &mut self.load_samples;
        if samples.len() >= MAX_LOAD_SAMPLES {
            let mut positions = 0..;
            samples.retain(|_| {
                positions
                    .next()
                    .is_some_and(|index| index >= MAX_LOAD_SAMPLES / 2 || index % 2 == 0)
            });
        }
        samples.push(LoadSample {
            timestamp: self.context.now.wall,
            ncpus,
            used_cpus,
            pending_count,
        });
    }
}
