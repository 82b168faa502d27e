//! `hansa run`: runs one command as an interactive job.

use std::process::ExitCode;

use anyhow::{Context, Result};
use hansa_client::{AttachEvent, Client, ProcessContext};
use hansa_directives::{JobSource, QsubOptions};
use hansa_model::InteractiveMode;

use crate::output::print_notice;

#[derive(clap::Args)]
pub struct RunArgs {
    /// Resources, as for qsub: ncpus=4,mem=8gb,walltime=10:00,site=a,b
    #[arg(short = 'l', long = "resources", value_name = "LIST")]
    resources: Vec<String>,
    /// The queue, or QUEUE@SITE to run only at that site
    #[arg(short, long)]
    queue: Option<String>,
    #[arg(short = 'P', long)]
    project: Option<String>,
    /// The job's name [default: the program's name]
    #[arg(short = 'N', long)]
    name: Option<String>,
    /// Attributes, as for qsub. With sandbox=PRIVATE the job can run at a site that shares no files
    #[arg(short = 'W', long = "attribute", value_name = "NAME=VALUE")]
    attributes: Vec<String>,
    /// Variables to set or pass on, as for qsub
    #[arg(short, long, value_name = "LIST")]
    variables: Option<String>,
    /// Export only the variables of -v, not the whole environment
    #[arg(long)]
    clean_env: bool,
    /// A program and its arguments, executed without a shell in the current directory
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl RunArgs {
    pub fn run_command(self, client: &mut Client) -> Result<ExitCode> {
        let program = self.command[0].rsplit('/').next().unwrap_or_default();
        let is_valid_name_char = |c: char| c.is_ascii_alphanumeric() || "-_+.".contains(c);
        let is_valid_job_name =
            program.starts_with(char::is_alphanumeric) && program.chars().all(is_valid_name_char);
        let single_value_flags = [
            ('q', self.queue),
            ('P', self.project),
            ('N', self.name.or_else(|| is_valid_job_name.then(|| program.into()))),
            ('v', self.variables),
            ('V', (!self.clean_env).then(String::new)),
        ];
        let flags =
            (single_value_flags.into_iter().filter_map(|(letter, value)| Some((letter, value?))))
                .chain(self.resources.into_iter().map(|list| ('l', list)))
                .chain(self.attributes.into_iter().map(|attribute| ('W', attribute)));
        let options = QsubOptions::from_flags(flags)?;
        let mut parsed = hansa_directives::parse_jobs(
            JobSource::Command(self.command),
            &options,
            &ProcessContext::new()?,
        )?;
        let mut job = parsed.jobs.pop().context("the command produced no job")?;
        // The job is not rerunnable, because its standard input cannot be replayed.
        (job.spec.interactive, job.spec.rerunnable) = (Some(InteractiveMode::Pipes), false);
        if !job.spec.files.sandbox {
            job.spec.files.work_dir = Some(job.spec.files.submit_dir.clone());
        }
        let submitted = client.submit_job(job.spec, job.payload, false)?;
        for message in parsed.warnings.iter().chain(&submitted.notes) {
            print_notice(format!("hansa: {message}"));
        }
        let code = client.attach_to_job(&submitted.id, |event| {
            if let AttachEvent::StageOutIncomplete(message) = event {
                print_notice(format!("hansa: {message}"));
            }
        })?;
        Ok(code.into())
    }
}
