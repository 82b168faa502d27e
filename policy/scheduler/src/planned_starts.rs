//! Exposes the last cycle's backfill reservations for display.

use hansa_model::{Placement, TimestampMs};

use crate::{MappedClass, Scheduler};

#[derive(Clone, Debug)]
pub struct PlannedStart<'a> {
    pub mapped_class: &'a MappedClass,
    /// Zero-based position of the job in its class, oldest first.
    pub position: usize,
    pub placement: Placement,
    pub start: TimestampMs,
    pub end: TimestampMs,
}

impl Scheduler {
    pub fn iter_planned_starts(&self) -> impl Iterator<Item = PlannedStart<'_>> {
        let pending_classes = self.pending_classes.iter().filter_map(|(_, pending_class)| {
            Some((pending_class, pending_class.compiled.plan_request.as_ref().ok()?))
        });
        pending_classes.flat_map(move |(pending_class, plan_request)| {
            pending_class.reservations.iter().enumerate().map(move |(position, reservation)| {
                PlannedStart {
                    mapped_class: &pending_class.mapped_class,
                    position,
                    placement: self.build_placement(
                        &plan_request.compiled_request,
                        &pending_class.mapped_class.class.request,
                        &reservation.chunk_placements,
                    ),
                    start: reservation.start,
                    end: reservation.start + plan_request.duration,
                }
            })
        })
    }
}
