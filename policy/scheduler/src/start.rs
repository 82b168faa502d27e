//! Starts a selected job: chooses its nodes, allocates them, and lists other adverts that fit the
//! allocation.

use crate::profile::ProfileUpdate;
use hansa_model::{
    ByteSize, ClassId, EquivalenceClass, JobNumber, NodeAssignment, NodeName, Placement,
    ResourceRequest, StartKind, TimestampMs,
};

use crate::cycle::CycleState;
use crate::matcher::{self, ChunkPlacement};
use crate::node::Partition;
use crate::planner::SearchWindow;
use crate::priority::{PriorityQueue, RankedJob};
use crate::request::{CPU_INDEX, CompiledRequest, MEM_INDEX, ResourceVector};
use crate::{
    AllocationId, MappedClass, PluginError, PluginJob, PluginNode, Scheduler, SchedulerPlugin,
};

const MAX_ALTERNATIVES: usize = 4;

/// A job that has been allocated nodes and is no longer pending.
#[derive(Clone, Debug)]
pub struct StartDecision {
    pub allocation: AllocationId,
    pub mapped_class: MappedClass,
    /// The local job number, or `None` for an advert.
    pub job: Option<JobNumber>,
    pub placement: Placement,
    pub kind: StartKind,
    /// Other adverts of the same origin and queue that fit the same placement, in priority order.
    pub alternatives: Vec<ClassId>,
}

impl Scheduler {
    pub(crate) fn start_job(
        &mut self,
        cycle: &mut CycleState,
        ranked_job: RankedJob,
        partition: Partition,
        chunk_placements: Vec<ChunkPlacement>,
    ) {
        let now = cycle.priority_queue.now;
        let select_nodes = |plugin: &mut dyn SchedulerPlugin, scheduler: &Self, job: &PluginJob| {
            scheduler.find_plugin_placement(plugin, job, ranked_job.class_key, now)
        };
        let chunk_placements = self
            .call_plugin_for_job(&mut cycle.priority_queue, ranked_job, select_nodes)
            .flatten()
            .unwrap_or(chunk_placements);
        let pending_class = &self.pending_classes[ranked_job.class_key];
        let Ok(plan_request) = &pending_class.compiled.plan_request else { return };
        assert!(
            SearchWindow::new(&self.node_table, plan_request, now)
                .fits_ignoring_reservations(&chunk_placements),
            "starting a job of class {:?} would overcommit its nodes: {chunk_placements:?}",
            pending_class.mapped_class.class
        );
        let mapped_class = pending_class.mapped_class.clone();
        let placement = self.build_placement(
            &plan_request.compiled_request,
            &mapped_class.class.request,
            &chunk_placements,
        );
        let kind = match cycle.previous_reservation_counts.get_mut(&ranked_job.class_key) {
            _ if partition == Partition::Admin => StartKind::AdminSlot,
            Some(count @ 1..) => {
                *count -= 1;
                StartKind::Reserved
            }
            _ if cycle.partitions.get(&partition).is_some_and(|progress| progress.is_blocked) => {
                StartKind::Backfilled
            }
            _ => StartKind::InOrder,
        };
        let alternatives = match ranked_job.pending_job.job {
            Some(_) => Vec::new(),
            None => (cycle.alternatives.entry(ranked_job.class_key))
                .or_insert_with(|| {
                    self.find_alternative_classes(&cycle.priority_queue, &mapped_class.class)
                })
                .clone(),
        };
        let allocation = self.allocate_resources(&mapped_class, placement.clone(), now);
        cycle.result.starts.push(StartDecision {
            allocation,
            mapped_class,
            job: ranked_job.pending_job.job,
            placement,
            kind,
            alternatives,
        });
        let pending_jobs = &mut self.pending_classes[ranked_job.class_key].pending_jobs;
        pending_jobs.remove_job(ranked_job.pending_job);
        let next_job = pending_jobs.get_job_at_or_after(ranked_job.pending_job);
        self.record_job_start(&mut cycle.priority_queue, ranked_job.class_key);
        self.enqueue_job(&mut cycle.priority_queue, ranked_job.class_key, next_job);
    }

    /// Finds a placement for an immediate start that avoids the `excluded` nodes and all
    /// reservations.
    pub fn find_placement(
        &mut self,
        now: TimestampMs,
        mapped_class: &MappedClass,
        excluded: &[NodeName],
    ) -> Option<Placement> {
        self.advance_to_time(now);
        let plan_request = self.build_plan_request(mapped_class).ok()?;
        let pending_classes = self.pending_classes.iter();
        let reservations = pending_classes.flat_map(|(key, pending_class)| {
            pending_class.reservations.iter().map(move |reservation| (key, reservation.clone()))
        });
        let reservations: Vec<_> = reservations.collect();
        for (class_key, reservation) in &reservations {
            self.update_backfill_reservation(ProfileUpdate::Add, *class_key, reservation);
        }
        let nodes = &self.node_table.nodes;
        let allowed_nodes =
            (0..nodes.len()).filter(|&index| !excluded.contains(&nodes[index].name));
        let chunk_placements = matcher::place_chunks(
            &SearchWindow::new(&self.node_table, &plan_request, now),
            &plan_request.compiled_request,
            allowed_nodes,
        );
        for (class_key, reservation) in &reservations {
            self.update_backfill_reservation(ProfileUpdate::Remove, *class_key, reservation);
        }
        Some(self.build_placement(
            &plan_request.compiled_request,
            &mapped_class.class.request,
            &chunk_placements?,
        ))
    }

    /// Finds a placement in the plugin's node order, if the plugin ranks nodes for this job.
    fn find_plugin_placement(
        &self,
        plugin: &mut dyn SchedulerPlugin,
        job: &PluginJob,
        class_key: usize,
        now: TimestampMs,
    ) -> Result<Option<Vec<ChunkPlacement>>, PluginError> {
        let plan_request = self.pending_classes[class_key].compiled.plan_request.as_ref().ok();
        let Some(plan_request) = plan_request.filter(|plan_request| {
            plan_request.partition == Partition::Main && plugin.can_rank_nodes(job)
        }) else {
            return Ok(None);
        };
        let (window, compiled_request) = (
            SearchWindow::new(&self.node_table, plan_request, now),
            &plan_request.compiled_request,
        );
        let has_capacity = |&node: &usize| {
            compiled_request.chunk_groups.iter().any(|chunk_group| {
                matcher::count_fitting_chunks(
                    &window,
                    compiled_request,
                    node,
                    chunk_group,
                    &ResourceVector::new(),
                ) > 0
            })
        };
        let mut free_nodes: Vec<_> =
            self.node_table.iter_free_nodes(0).filter(has_capacity).map(Some).collect();
        let plugin_nodes = free_nodes.iter().flatten().map(|&node_index| {
            let node = &self.node_table.nodes[node_index];
            PluginNode {
                name: &node.name,
                ncpus: node.main.capacity[CPU_INDEX],
                free_cpus: node.main.get_free_amount(CPU_INDEX),
                mem: ByteSize(node.main.capacity[MEM_INDEX]),
                free_mem: ByteSize(node.main.get_free_amount(MEM_INDEX)),
                load: node.load,
                resources: &node.attributes,
            }
        });
        let preferred = plugin.rank_nodes(job, &plugin_nodes.collect::<Vec<_>>())?;
        let order = preferred.into_iter().chain(0..free_nodes.len());
        let order: Vec<usize> =
            order.filter_map(|index| free_nodes.get_mut(index)?.take()).collect();
        Ok(matcher::place_chunks(&window, compiled_request, order.into_iter()))
    }

    fn find_alternative_classes(
        &self,
        priority_queue: &PriorityQueue,
        allocated_class: &EquivalenceClass,
    ) -> Vec<ClassId> {
        let is_fitting_job = |ranked_job: &RankedJob| {
            fits_in_allocation(
                &self.pending_classes[ranked_job.class_key].mapped_class.class,
                allocated_class,
            )
        };
        let mut ranked_jobs: Vec<RankedJob> =
            priority_queue.iter_remaining().filter(is_fitting_job).collect();
        ranked_jobs.sort_unstable();
        ranked_jobs
            .iter()
            .take(MAX_ALTERNATIVES)
            .map(|ranked_job| self.pending_classes[ranked_job.class_key].mapped_class.id)
            .collect()
    }

    /// Converts `chunk_placements` to node assignments in the order of the request's chunks.
    pub(crate) fn build_placement(
        &self,
        compiled_request: &CompiledRequest,
        request: &ResourceRequest,
        chunk_placements: &[ChunkPlacement],
    ) -> Placement {
        let mut placement = Placement::with_capacity(chunk_placements.len());
        for chunk_placement in chunk_placements {
            let node = &self.node_table.nodes[chunk_placement.node].name;
            let build_assignment =
                |chunk, count| NodeAssignment { node: node.clone(), chunk, count };
            match compiled_request.chunk_groups[chunk_placement.group_index].chunk_index {
                Some(chunk) => {
                    placement.push(build_assignment(chunk, chunk_placement.count as u32))
                }
                None => placement.extend(
                    (0..)
                        .zip(&request.chunks)
                        .map(|(index, chunk)| build_assignment(index, chunk.count)),
                ),
            }
        }
        placement.sort_by_key(|assignment| assignment.chunk);
        placement
    }
}

/// Whether a job of `class` fits in the exact placement and walltime of `allocated_class`.
fn fits_in_allocation(class: &EquivalenceClass, allocated_class: &EquivalenceClass) -> bool {
    let (request, allocated_request) = (&class.request, &allocated_class.request);
    request.walltime <= allocated_request.walltime
        && (&class.owner.site, &class.queue)
            == (&allocated_class.owner.site, &allocated_class.queue)
        && class.has_stage_in <= allocated_class.has_stage_in
        && (&request.place, &request.job_wide)
            == (&allocated_request.place, &allocated_request.job_wide)
        && request.chunks.len() == allocated_request.chunks.len()
        && request.chunks.iter().zip(&allocated_request.chunks).all(|(chunk, allocated_chunk)| {
            (chunk.count, &chunk.resources) == (allocated_chunk.count, &allocated_chunk.resources)
                && chunk.ncpus <= allocated_chunk.ncpus
                && chunk.mem <= allocated_chunk.mem
                && chunk.ngpus <= allocated_chunk.ngpus
        })
}
