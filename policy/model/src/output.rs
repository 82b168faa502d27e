//! Resolves the paths of a job's output files.

use crate::{JobId, JobSpec, JoinOutput, Text};

/// One of a job's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl JobSpec {
    /// Returns the stream whose file receives the output written to `stream`, after applying `-j`.
    pub fn resolve_joined_stream(&self, stream: OutputStream) -> OutputStream {
        match self.files.join {
            JoinOutput::Separate => stream,
            JoinOutput::IntoStdout => OutputStream::Stdout,
            JoinOutput::IntoStderr => OutputStream::Stderr,
        }
    }

    /// Returns the path at the origin of the file for `stream`, ignoring `-j`.
    pub fn get_output_path(&self, id: &JobId, stream: OutputStream) -> String {
        let (requested_path, letter, suffix) = match stream {
            OutputStream::Stdout => (&self.files.stdout, 'o', "OU"),
            OutputStream::Stderr => (&self.files.stderr, 'e', "ER"),
        };
        match requested_path {
            Some(directory) if directory.ends_with('/') => {
                format!("{}{id}.{suffix}", id.expand_placeholders(directory))
            }
            Some(path) => id.expand_placeholders(path),
            None => {
                let directory = self.files.submit_dir.trim_end_matches('/');
                let task =
                    id.kind.get_task_index().map(|index| format!(".{index}")).unwrap_or_default();
                format!("{directory}/{}.{letter}{}{task}", self.name, id.number)
            }
        }
    }
}

impl JobId {
    /// Replaces `^job_number^`, `^job_id^` and `^array_index^` in `path`.
    pub fn expand_placeholders(&self, path: &Text) -> String {
        let mut path = path.replace("^job_number^", &self.number.to_string());
        path = path.replace("^job_id^", &self.to_string());
        match self.kind.get_task_index() {
            Some(index) => path.replace("^array_index^", &index.to_string()),
            None => path,
        }
    }
}
