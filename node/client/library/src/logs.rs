//! Reads a job's output: from its agent while it runs, and from the output file after it ends.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::thread;
use std::time::Duration;

use hansa_api::{StreamKind, WaitCondition};
use hansa_model::{JobRef, JobState, OutputStream, RequestError};

use crate::{Client, ClientError, StreamError};

const REOPEN_DELAY: Duration = Duration::from_millis(200);

impl Client {
    /// Writes the job's output so far to `writer`. With `follow`, streams all further output, each
    /// byte exactly once, across disconnections and restarts.
    pub fn copy_job_output(
        &mut self,
        job: &JobRef,
        output_stream: OutputStream,
        follow: bool,
        writer: &mut impl Write,
        warn: impl Fn(&str),
    ) -> Result<(), ClientError> {
        let (mut copied_bytes, mut last_attempt, mut initial_length) = (0, None, 0);
        loop {
            let status = if follow {
                self.wait_for_job_or_warn(job, WaitCondition::Launched, &warn)?
            } else {
                self.get_job_status(job)?
            };
            if status.tasks.is_some() {
                return Err(StreamError::ArrayJob(status.id).into());
            }
            if status.spec.interactive.is_some() {
                return Err(StreamError::InteractiveJob(status.id).into());
            }
            let Some(execution) = &status.execution else { return Ok(()) };
            let (is_append, is_local) =
                (status.spec.files.append, execution.site == status.id.site);
            let previous = last_attempt.replace((execution.attempt.clone(), is_local));
            let is_same_file = previous.is_some_and(|(attempt, was_local)| {
                attempt == execution.attempt || is_append && is_local && was_local
            });
            let stream = status.spec.resolve_joined_stream(output_stream);
            let path = status.spec.get_output_path(&status.id, stream);
            let get_file_length = || fs::metadata(&path).map_or(0, |metadata| metadata.len());
            if !is_same_file {
                (copied_bytes, initial_length) = (0, if is_append { get_file_length() } else { 0 });
            }
            let has_stage_out_error =
                execution.result.as_ref().is_some_and(|result| result.stage_out_error.is_some());
            if status.state.is_terminal() && !has_stage_out_error {
                // The offset of the already copied output in the appended file is unknown.
                if is_append && !is_local && copied_bytes > 0 {
                    if ![copied_bytes, initial_length + copied_bytes].contains(&get_file_length()) {
                        warn(&format!("{path} contains additional output that was not printed"));
                    }
                    return Ok(());
                }
                return copy_file_from_offset(&path, copied_bytes, writer);
            }
            let is_final_read = !follow || status.state.is_terminal();
            match self.open_job_stream(
                job,
                None,
                StreamKind::Logs { stream, follow: !is_final_read },
            ) {
                Ok(stream) => {
                    copied_bytes =
                        copied_bytes.max(copy_from_offset(stream, copied_bytes, writer)?);
                    if is_final_read {
                        return Ok(());
                    }
                }
                Err(_) if status.state.is_terminal() => {
                    return copy_file_from_offset(&path, copied_bytes, writer);
                }
                // The job has ended or is moving between nodes since its status was read.
                Err(ClientError::Rejected(RequestError::Finished(_))) => {}
                Err(ClientError::Rejected(
                    RequestError::WrongState(_) | RequestError::Unreachable(_),
                )) if follow => {}
                Err(ClientError::Rejected(RequestError::WrongState(_)))
                    if status.state != JobState::Exiting =>
                {
                    if !self.get_job_status(job)?.state.is_terminal() {
                        return Ok(());
                    }
                }
                Err(error) => return Err(error),
            }
            if !self.get_job_status(job)?.state.is_terminal() {
                thread::sleep(REOPEN_DELAY);
            }
        }
    }
}

/// Copies `stream` after its first `offset` bytes until it ends or fails. Returns the total bytes
/// read, including skipped ones.
fn copy_from_offset(
    mut stream: impl Read,
    offset: u64,
    writer: &mut impl Write,
) -> Result<u64, ClientError> {
    let mut buffer = vec![0; 64 << 10];
    let mut bytes_read = 0;
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        let skipped_bytes = offset.saturating_sub(bytes_read).min(length as u64) as usize;
        let written =
            writer.write_all(&buffer[skipped_bytes..length]).and_then(|()| writer.flush());
        written.map_err(ClientError::with_io_context("standard output"))?;
        bytes_read += length as u64;
    }
    Ok(bytes_read)
}

fn copy_file_from_offset(
    path: &str,
    offset: u64,
    writer: &mut impl Write,
) -> Result<(), ClientError> {
    let copied = fs::metadata(path).and_then(|metadata| {
        // A device or pipe retains no output, and reading it could block.
        if metadata.is_file() {
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(offset))?;
            io::copy(&mut file, writer)?;
        }
        writer.flush()
    });
    match copied {
        Err(error) if error.kind() == ErrorKind::NotFound && offset > 0 => Ok(()),
        copied => copied.map_err(ClientError::with_io_context(path)),
    }
}
