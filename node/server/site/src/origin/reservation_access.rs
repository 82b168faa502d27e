//! Admission checks for a job that is submitted to a reservation's queue.

use hansa_model::{Caller, DurationMs, EquivalenceClass, QueueName, RequestError};

use crate::context::LeaderContext;

/// The maximum time by which a start time may lie in the past and still mean the current time,
/// since commands specify whole minutes.
pub(crate) const START_TIME_TOLERANCE: DurationMs = DurationMs::from_secs(60);

/// Checks that `owner` is an authorized user if the queue of `class` belongs to a reservation.
pub(super) fn check_reservation_access(
    context: &LeaderContext<'_>,
    owner: &Caller,
    class: &EquivalenceClass,
) -> Result<(), RequestError> {
    let Some(number) = class.queue.to_reservation_number() else { return Ok(()) };
    let reservation = context
        .state
        .reservations
        .get(&number)
        .filter(|_| class.queue == QueueName::from_reservation_number(number));
    let reservation = reservation.ok_or_else(|| RequestError::UnknownQueue(class.queue.clone()))?;
    if reservation.owner == owner.name || reservation.users.contains(&owner.name) {
        return Ok(());
    }
    Err(RequestError::Unauthorized(format!(
        "{} may not use reservation {}",
        owner.name, class.queue
    )))
}

/// Returns a warning if the walltime of `class` exceeds the remaining time of its reservation.
pub(super) fn get_reservation_end_warning(
    context: &LeaderContext<'_>,
    class: &EquivalenceClass,
) -> Option<String> {
    let reservation = context.state.reservations.get(&class.queue.to_reservation_number()?)?;
    let remaining =
        reservation.get_end_time().duration_since(reservation.start.max(context.now.wall));
    (class.request.walltime > remaining + START_TIME_TOLERANCE).then(|| {
        format!(
            "reservation {} has {remaining} left, less than the walltime; the job ends with it",
            class.queue
        )
    })
}
