//! Builds the command line that starts a job's script or command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use hansa_agent_system::launcher::{Command, LaunchError};
use hansa_model::Program;

use crate::job::Job;
use crate::job_resources::JobResources;
use crate::resources::shared_files::SharedFile;

pub struct JobCommandLine {
    program: OsString,
    arguments: Vec<OsString>,
    interpreter: Option<PathBuf>,
    script: Option<SharedFile>,
}

impl JobCommandLine {
    pub fn from_program(
        job: &Job,
        job_resources: &JobResources,
        program: &Program,
    ) -> Result<Self, LaunchError> {
        let (assignment, agent_options) = (&job.launch.assignment, &job.node_context.agent_options);
        let shell =
            assignment.spec.shell.as_deref().map_or(&*job_resources.account.shell, Path::new);
        let uses_login_shell = job.config.execution.login_shell && !agent_options.is_bare;
        let (mut interpreter, mut script) = (None, None);
        let mut arguments: Vec<OsString> = match program {
            Program::Command(argv) => argv.iter().map(Into::into).collect(),
            Program::Shell => vec![shell.into()],
            Program::Script { text, arguments } => {
                let file = job.supervisor.shared_files.store_script(
                    assignment.payload,
                    &job_resources.account,
                    text,
                )?;
                let mut argv = parse_shebang(text).unwrap_or_else(|| vec![shell.into()]);
                interpreter = argv.first().map(PathBuf::from).filter(|path| path.is_absolute());
                argv.push(script.insert(file).as_os_str().into());
                argv.extend(arguments.iter().map(Into::into));
                if uses_login_shell {
                    wrap_in_login_shell(shell, agent_options.tools_dir.as_deref(), &argv)
                } else {
                    argv
                }
            }
        };
        if job_resources.is_restart()
            && assignment.spec.checkpoint.as_ref().is_some_and(|spec| spec.signal.is_none())
        {
            // Without a restart command, the job runs from the beginning.
            let restart = job
                .config
                .execution
                .checkpoint
                .restart
                .iter()
                .flat_map(|command| command.as_argv());
            arguments.splice(..0, restart.map(Into::into));
        }
        let executable = arguments.first().cloned().unwrap_or_default();
        if *program == Program::Shell && uses_login_shell {
            // A leading dash in `argv[0]` makes any shell a login shell.
            arguments =
                vec![[OsStr::new("-"), shell.file_name().unwrap_or_default()].join(OsStr::new(""))];
        }
        Ok(Self { program: executable, arguments, interpreter, script })
    }

    pub fn build_command<'a>(&'a self, job_resources: &'a JobResources) -> Command<'a> {
        let (interpreter, script) = (self.interpreter.as_deref(), self.script.as_deref());
        Command {
            program: &self.program,
            interpreter,
            script,
            ..job_resources.build_command(&self.arguments)
        }
    }
}

/// Parses the interpreter and its single optional argument, as the kernel does.
fn parse_shebang(script: &[u8]) -> Option<Vec<OsString>> {
    let line = script.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?.trim_ascii();
    let parts = line.splitn(2, u8::is_ascii_whitespace).map(<[u8]>::trim_ascii);
    (!line.is_empty()).then(|| parts.map(|part| OsStr::from_bytes(part).into()).collect())
}

/// Wraps `arguments` in a login shell that reads its profile and then execs them, so that the
/// script receives the job's signals and determines its exit status.
fn wrap_in_login_shell(
    shell: &Path,
    tools: Option<&Path>,
    arguments: &[OsString],
) -> Vec<OsString> {
    let mut line = b"exec".to_vec();
    if let Some(tools) = tools {
        // The profile may have replaced the job's `PATH`.
        line.extend(
            [b" /usr/bin/env PATH=", &quote_argument(tools.as_ref())[..], b":\"$PATH\""].concat(),
        );
    }
    for argument in arguments {
        line.extend([b" ", &quote_argument(argument)[..]].concat());
    }
    // C shells accept `-l` only as the sole argument. They read `.cshrc` without it.
    let login = (!shell.as_os_str().as_bytes().ends_with(b"csh")).then(|| "-l".into());
    [shell.into()].into_iter().chain(login).chain(["-c".into(), OsString::from_vec(line)]).collect()
}

/// Quotes one argument for a Bourne or C shell.
fn quote_argument(argument: &OsStr) -> Vec<u8> {
    let mut text = vec![b'\''];
    for &byte in argument.as_bytes() {
        match byte {
            b'\'' | b'!' | b'\\' => text.extend([b'\'', b'\\', byte, b'\'']),
            _ => text.push(byte),
        }
    }
    text.push(b'\'');
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_shebang_matches_kernel_behavior() {
        let parse = |script: &str| {
            parse_shebang(script.as_bytes()).map(|parts| parts.join(OsStr::new("|")))
        };
        assert_eq!(parse("#! /bin/bash  -e -u \necho"), Some("/bin/bash|-e -u".into()));
        assert_eq!(parse("#!/bin/sh"), Some("/bin/sh".into()));
        assert_eq!((parse("#!\n"), parse("echo")), (None, None));
    }

    #[test]
    fn quoted_argument_round_trips_through_shell() {
        let argument = "it's $HOME `id` \\ \"a\" !x\n*";
        let line = [b"printf %s ", &quote_argument(argument.as_ref())[..]].concat();
        let shell =
            std::process::Command::new("/bin/sh").arg("-c").arg(OsStr::from_bytes(&line)).output();
        assert_eq!(shell.unwrap().stdout, argument.as_bytes());
    }
}
