//! Parses job ids and destinations from command-line operands.

use hansa_model::{ArraySpec, JobIdKind, JobRef, QueueName, RequestError};

use crate::error::OtherSiteError;
use crate::{CommandError, CommandSession};

/// The jobs named by a list of operands.
#[derive(Default)]
pub struct JobOperands {
    pub ids: Vec<JobRef>,
    /// For each id, whether it came from a range such as `123[2-9]`.
    pub in_range: Vec<bool>,
}

impl CommandSession {
    /// Parses job operands. An invalid operand is reported and the others are still processed.
    pub fn parse_job_operands<'a>(
        &mut self,
        operands: impl IntoIterator<Item = &'a String>,
    ) -> Result<JobOperands, CommandError> {
        let mut jobs = JobOperands::default();
        for operand in operands {
            let (result, in_range) = match operand.parse() {
                Ok(id) => (Ok(vec![id]), false),
                Err(_) => (self.expand_task_range(operand), true),
            };
            match result {
                Ok(ids) => jobs.ids.extend(ids),
                Err(error) if error.is_unreachable() => return Err(error),
                Err(error) => self.report_error(error),
            }
            jobs.in_range.resize(jobs.ids.len(), in_range);
        }
        Ok(jobs)
    }

    /// Like `parse_job_operands`, but fails if `operands` is empty.
    pub fn parse_required_job_operands(
        &mut self,
        operands: &[String],
    ) -> Result<JobOperands, CommandError> {
        if operands.is_empty() {
            Err(CommandError::from_usage_message("missing job_id operand"))
        } else {
            self.parse_job_operands(operands)
        }
    }

    /// Returns the existing array tasks within a range such as `123[2-9]`.
    fn expand_task_range(&mut self, operand: &str) -> Result<Vec<JobRef>, CommandError> {
        let parse_operand = || {
            let (number, rest) = operand.split_once('[')?;
            let (range, site) = rest.split_once(']')?;
            Some((format!("{number}[]{site}").parse().ok()?, range.parse().ok()?))
        };
        let malformed =
            || CommandError::from_message(format!("illegally formed job identifier: {operand}"));
        let (array, range): (JobRef, ArraySpec) = parse_operand().ok_or_else(malformed)?;
        let status = self.client.get_job_status(&array)?;
        let has_task = |index: &u32| {
            status
                .spec
                .array
                .iter()
                .any(|array_spec| array_spec.tasks.get_position(*index).is_some())
        };
        let task = |index| JobRef { kind: JobIdKind::Task(index), ..array.clone() };
        let tasks: Vec<_> = range.tasks.iter_indices().filter(has_task).map(task).collect();
        if tasks.is_empty() {
            let first = task(range.tasks.get_index(0).unwrap_or_default());
            return Err(RequestError::UnknownJob(first.to_job_id(&status.id.site)).into());
        }
        Ok(tasks)
    }

    /// Returns the queue in `queue`, `queue@server` or `@server`. Any server name that is not a
    /// peer site means the local site.
    pub fn parse_destination(&mut self, operand: &str) -> Result<Option<QueueName>, CommandError> {
        if operand.is_empty() {
            return Err(CommandError::from_message(
                "an operand is empty: expected a job id, queue or server",
            ));
        }
        let (queue, server) = operand.split_once('@').unwrap_or((operand, ""));
        if !server.is_empty()
            && self.client.list_sites()?.iter().skip(1).any(|site| site.name.as_str() == server)
        {
            return Err(OtherSiteError::Destination { server: server.into() }.into());
        }
        if queue.is_empty() {
            return Ok(None);
        }
        let queue: QueueName = queue.parse()?;
        if queue.to_reservation_number().is_some()
            || self.client.list_queues()?.iter().any(|known_queue| known_queue.name == queue)
        {
            return Ok(Some(queue));
        }
        Err(RequestError::UnknownQueue(queue).into())
    }
}

/// Parses a user list such as `a,b@host`, ignoring the hosts.
pub fn parse_user_list(list: &str) -> Result<Vec<hansa_model::UserName>, CommandError> {
    let names = list.split(',').filter_map(|user| user.trim_start_matches('+').split('@').next());
    Ok(names.map(str::parse).collect::<Result<_, _>>()?)
}
