//! Advance reservations. Each is confirmed or rejected immediately, and has its own queue.

use std::collections::BTreeSet;

use hansa_api::{ReservationRequest, ReservationView};
use hansa_model::limits::MAX_JOB_NAME_BYTES;
use hansa_model::{
    ByteSize, Caller, DurationMs, JobIdKind, JobSpec, NodeName, QueueName, RequestError,
    ReservationNumber, Role,
};

use crate::context::{LeaderContext, WallClockTimer};
use crate::error::RejectionCause;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::{GridView, Origin, START_TIME_TOLERANCE, delete_job};
use crate::record::SiteCommand;
use crate::state::{Reservation, VirtualCluster};

const MAX_RESERVATION_USERS: usize = 1024;

pub(crate) fn create_reservation(
    context: &mut LeaderContext<'_>,
    executor: &Executor,
    caller: &Caller,
    reservation_request: ReservationRequest,
    cluster: Option<VirtualCluster>,
) -> Result<ReservationView, RejectionCause> {
    context.check_not_pool_account(&caller.name)?;
    let ReservationRequest { idempotency_key, name, start, mut request, users } =
        reservation_request;
    if let Some(number) = context.state.idempotency_keys.get(idempotency_key) {
        let number = number.to_reservation_number();
        return build_reservation_view(context, executor, number)
            .ok_or(RequestError::UnknownReservation(number).into());
    }
    request.validate_request()?;
    if !request.sites.allows_site(&context.state.name) {
        let cause = "a reservation holds nodes of the local site only";
        return Err(RequestError::from_invalid_value("Resource_List.site", cause).into());
    }
    for (resource, value) in request.chunks.iter().flat_map(|chunk| &chunk.resources) {
        context.get_policy().check_resource(resource, value)?;
    }
    if request.walltime == DurationMs::ZERO || start + START_TIME_TOLERANCE < context.now.wall {
        return Err(RequestError::from_invalid_value(
            "reserve_start",
            "the start must be in the future and the duration must be positive",
        )
        .into());
    }
    if name
        .as_ref()
        .is_some_and(|name| name.len() > MAX_JOB_NAME_BYTES || name.contains(char::is_control))
    {
        let cause = format!("use up to {MAX_JOB_NAME_BYTES} characters, on one line");
        return Err(RequestError::from_invalid_value("Reserve_Name", cause).into());
    }
    if users.len() > MAX_RESERVATION_USERS {
        return Err(RequestError::from_exceeded_limit(
            "the reservation's list of users",
            MAX_RESERVATION_USERS,
        )
        .into());
    }
    check_reservation_permission(context, caller)?;
    let mem_per_cpu = get_default_memory(context, caller);
    for chunk in request.chunks.iter_mut().filter(|chunk| chunk.mem == ByteSize::ZERO) {
        chunk.mem = mem_per_cpu.saturating_mul(chunk.ncpus.into());
    }
    let start = start.max(context.now.wall);
    let placement =
        context.scheduler.place_reservation(context.now.wall, &caller.name, &request, start);
    let placement =
        placement.map_err(|reason| RejectionCause::ReservationUnschedulable { reason })?;

    let number = context.state.get_next_reservation_number();
    context.scheduler.add_reservation(number, &request, placement.clone(), start);
    let reservation =
        Reservation { name, owner: caller.name.clone(), users, start, request, placement, cluster };
    context
        .set_wall_clock_timer(WallClockTimer::ReservationEnd(number), reservation.get_end_time());
    context.log_site_command(SiteCommand::Reserve {
        key: idempotency_key,
        reservation: Box::new(reservation),
    });
    build_reservation_view(context, executor, number)
        .ok_or(RequestError::UnknownReservation(number).into())
}

/// Returns the verifier's default memory for a one-CPU job in a reservation.
fn get_default_memory(context: &LeaderContext<'_>, caller: &Caller) -> ByteSize {
    let queue =
        Some(QueueName::from_reservation_number(context.state.get_next_reservation_number()));
    let mut default_spec = JobSpec { queue, ..JobSpec::default() };
    if let Ok(verifier) = context.verifier.as_ref() {
        _ = verifier.verify_job(caller, &mut default_spec);
    }
    default_spec.request.sum_mem()
}

fn check_reservation_permission(
    context: &LeaderContext<'_>,
    caller: &Caller,
) -> Result<(), RejectionCause> {
    let config = &context.get_policy().scheduling.reservations;
    let reservation_count = context
        .state
        .reservations
        .values()
        .filter(|reservation| reservation.owner == caller.name)
        .count();
    if context.get_role(caller)? == Role::Operator {
        Ok(())
    } else if !config.users.allows_subject(caller) {
        Err(RequestError::Unauthorized(format!(
            "{} may not create reservations at this site",
            caller.name
        ))
        .into())
    } else if reservation_count >= config.max_per_user as usize {
        Err(RejectionCause::TooManyReservations { count: reservation_count })
    } else {
        Ok(())
    }
}

pub(crate) fn delete_reservation(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &Federation,
    caller: &Caller,
    number: ReservationNumber,
) -> Result<(), RequestError> {
    let reservation =
        context.state.reservations.get(&number).ok_or(RequestError::UnknownReservation(number))?;
    if reservation.owner != caller.name {
        if context.get_role(caller)? < Role::Operator {
            return Err(RequestError::Unauthorized(format!(
                "R{number} belongs to {}",
                reservation.owner
            )));
        }
        context.log_audit_entry(caller, format!("delete reservation R{number}"));
    }
    end_reservation(context, origin, executor, federation, number, "was deleted");
    Ok(())
}

/// Deletes all pending and running jobs in the reservation's queue, and frees its nodes.
pub(crate) fn end_reservation(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &Federation,
    number: ReservationNumber,
    reason: &str,
) {
    let queue = QueueName::from_reservation_number(number);
    let queue_jobs = context.state.iter_jobs().filter(|view| view.class.queue == queue);
    for job in queue_jobs.map(|view| view.number).collect::<Vec<_>>() {
        delete_job(
            context,
            job,
            JobIdKind::Job,
            format!("deleted since reservation {queue} {reason}"),
        );
    }
    origin.process_state_changes(context, GridView::new(executor, federation));
    context.log_site_command(SiteCommand::DeleteReservation(number));
    context.wall_clock_timers.cancel_timer(WallClockTimer::ReservationEnd(number));
    context.scheduler.remove_reservation(number);
    executor.invalidate_capacities(context);
}

pub(crate) fn list_reservation_views(
    context: &LeaderContext<'_>,
    executor: &Executor,
) -> Vec<ReservationView> {
    context
        .state
        .reservations
        .keys()
        .filter_map(|&number| build_reservation_view(context, executor, number))
        .collect()
}

pub(crate) fn build_reservation_view(
    context: &LeaderContext<'_>,
    executor: &Executor,
    number: ReservationNumber,
) -> Option<ReservationView> {
    let Reservation { name, owner, users, start, request, placement, .. } =
        context.state.reservations.get(&number)?.clone();
    let (site, is_active) = (context.state.name.clone(), start <= context.now.wall);
    let (from, end) = (start.max(context.now.wall), start + request.walltime);
    let is_available = |name: &NodeName| {
        context.state.nodes.get(name).is_some_and(|node| {
            let is_closed = node.maintenance_queue
                || node.maintenance.is_some_and(|window| window.overlaps_interval(from, end));
            executor.is_node_registered(name)
                && !is_closed
                && executor.get_drain_reason(name, node).is_none()
        })
    };
    let nodes: BTreeSet<_> = placement.iter().map(|slice| &slice.node).collect();
    let unavailable_nodes = nodes.into_iter().filter(|name| !is_available(name)).cloned().collect();
    Some(ReservationView {
        number,
        site,
        name,
        owner,
        users,
        start,
        request,
        placement,
        is_active,
        unavailable_nodes,
    })
}
