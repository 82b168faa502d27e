//! `pbsdsh` and `pbs_tmrsh`: start processes on a job's nodes from inside the job.

use std::{env, fs, thread};

use hansa_api::process::SpawnRequest;
use hansa_client::{Client, ProcessContext, StdioForwarding, to_shell_exit_code};
use hansa_directives::{SubmitContext, getopt};
use hansa_model::{ExitReason, JobRef, NodeName};

use crate::{CommandError, CommandSession};

pub const PBSDSH_USAGE: &str =
    "[-c copies | -n index | -h host | -u] [-s] [-v] [-o] -- program [argument...]";

/// The exit code of `rsh` when the command was not started.
const EXIT_CODE_NOT_STARTED: u8 = 255;

/// The job in which this command runs.
struct CurrentJob {
    id: JobRef,
    /// The entries of `PBS_NODEFILE`.
    slots: Vec<NodeName>,
}

impl CurrentJob {
    fn from_environment() -> Result<Self, CommandError> {
        let not_in_job =
            || CommandError::from_message("not executing under PBS: this works only inside a job");
        let id =
            env::var("PBS_JOBID").ok().and_then(|id| id.parse().ok()).ok_or_else(not_in_job)?;
        let path = env::var("PBS_NODEFILE").map_err(|_| not_in_job())?;
        let text = fs::read_to_string(&path)
            .map_err(|error| CommandError::from_message(format!("{path}: {error}")))?;
        let slots = text
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<_>, _>>()
            .map_err(CommandError::from_message)?;
        if slots.is_empty() {
            Err(CommandError::from_message(format!("PBS_NODEFILE {path} contains no node names")))
        } else {
            Ok(Self { id, slots })
        }
    }

    fn find_slot(&self, host: &str) -> Result<usize, CommandError> {
        let matches_host = |node: &NodeName| {
            node.as_str() == host || node.as_str().split('.').next() == Some(host)
        };
        let found = self.slots.iter().position(matches_host);
        found.ok_or_else(|| {
            CommandError::from_message(format!(
                "host \"{host}\" is not a node in job <{}>",
                self.id
            ))
        })
    }

    fn run_task(
        &self,
        client: &mut Client,
        task: usize,
        slot: usize,
        command: &[String],
        forwarding: StdioForwarding,
    ) -> Result<ExitReason, CommandError> {
        let numbers = [("PBS_TASKNUM", task + 2), ("PBS_VNODENUM", slot)];
        let environment = numbers.map(|(name, number)| (name.into(), number.to_string())).into();
        let spawn = SpawnRequest { command: command.to_vec(), environment };
        Ok(client.spawn_process(&self.id, self.slots[slot].clone(), &spawn, forwarding)?)
    }
}

pub fn run_pbsdsh(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "+c:h:n:osuv")?;
    let command = arguments.trailing.as_ref().unwrap_or(&arguments.operands);
    if command.is_empty() {
        return Err(CommandError::from_usage_message("missing program operand"));
    }
    let parse_number = |letter| {
        let invalid_value = |_| {
            CommandError::from_usage_message(format!(
                "illegal -{letter} value: expected an integer from 0 to 65535"
            ))
        };
        arguments
            .get_value(letter)
            .map(|text| text.parse::<u16>().map(usize::from).map_err(invalid_value))
            .transpose()
    };
    let job = CurrentJob::from_environment()?;
    let slot_count = job.slots.len();
    let slots: Vec<usize> = match (parse_number('c')?, parse_number('n')?, arguments.get_value('h'))
    {
        (None, None, None) if arguments.has_flag('u') => {
            let mut seen = std::collections::BTreeSet::new();
            (0..slot_count).filter(|&slot| seen.insert(&job.slots[slot])).collect()
        }
        (copies, None, None) => {
            (0..copies.unwrap_or(slot_count)).map(|task| task % slot_count).collect()
        }
        (None, Some(index), None) => vec![index % slot_count],
        (None, None, Some(host)) => vec![job.find_slot(host)?],
        _ => return Err(CommandError::from_usage_message("use only one of -c, -n and -h")),
    };
    let forwarding =
        if arguments.has_flag('o') { StdioForwarding::Detached } else { StdioForwarding::Output };
    let batch_size = if arguments.has_flag('s') { 1 } else { slots.len().max(1) };
    let tasks: Vec<_> = slots.into_iter().enumerate().collect();
    for batch in tasks.chunks(batch_size) {
        let results: Vec<_> = thread::scope(|scope| {
            let spawn_task = |&(task, slot): &(usize, usize)| {
                let (job, mut client) = (&job, session.client.clone_disconnected());
                thread::Builder::new().spawn_scoped(scope, move || {
                    job.run_task(&mut client, task, slot, command, forwarding)
                })
            };
            let running: Vec<_> = batch.iter().map(spawn_task).collect();
            running
                .into_iter()
                .map(|task| {
                    task.map_err(CommandError::from_message)?
                        .join()
                        .map_err(|_| CommandError::from_message("a task panicked"))?
                })
                .collect()
        });
        for ((task, _), result) in batch.iter().zip(results) {
            // As in PBS, a task's non-zero exit status does not fail the command.
            match result {
                Ok(ExitReason::Exited(0)) if !arguments.has_flag('v') => {}
                Ok(ExitReason::Exited(code)) => {
                    session.print_warning(format_args!("task {task} exit status {code}"))
                }
                Ok(exit_reason) => session.print_warning(format_args!("task {task} {exit_reason}")),
                Err(error) => session.report_error(error),
            }
        }
    }
    Ok(())
}

pub fn run_pbs_tmrsh(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    // As with `rsh`, options may precede or follow the host.
    let leading_arguments = getopt::parse_arguments(args, "+l:n")?;
    let (host, rest) = leading_arguments
        .operands
        .split_first()
        .ok_or_else(|| CommandError::from_usage_message("missing host operand"))?;
    let trailing_arguments = getopt::parse_arguments(rest, "+l:n")?;
    let command = trailing_arguments.trailing.as_ref().unwrap_or(&trailing_arguments.operands);
    if command.is_empty() {
        return Err(CommandError::from_usage_message("missing program operand"));
    }
    let (user, host) =
        host.split_once('@').map_or((None, host.as_str()), |(user, host)| (Some(user), host));
    let forwarding = if leading_arguments.has_flag('n') || trailing_arguments.has_flag('n') {
        StdioForwarding::OutputAndSignals
    } else {
        StdioForwarding::All
    };
    let mut run_remote_command = || {
        if let Some(user) =
            user.or(leading_arguments.get_value('l')).or(trailing_arguments.get_value('l'))
            && ProcessContext::new()?.get_user_name().is_none_or(|account| account != user)
        {
            return Err(CommandError::from_message(format!("the job does not run as {user}")));
        }
        let job = CurrentJob::from_environment()?;
        match job.run_task(&mut session.client, 0, job.find_slot(host)?, command, forwarding)? {
            ExitReason::LaunchFailed { cause, .. } => Err(CommandError::from_message(cause)),
            exit_reason => Ok(to_shell_exit_code(exit_reason.to_exit_status())),
        }
    };
    session.exit_code = run_remote_command().map_err(|error| CommandError::Other {
        text: error.to_string(),
        code: EXIT_CODE_NOT_STARTED,
    })?;
    Ok(())
}
