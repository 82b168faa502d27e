//! Runs Hansa as a demo grid.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};
use hansa_api::SOCKET_VARIABLE;
use hansa_client::Client;
use nix::unistd::Pid;

use super::{CommandSet, NODE_CPU_COUNT, SchedulerInstance, read_pid};
use crate::BenchArgs;
use crate::shell::{ShellEnvironment, capture_stdout};

pub struct DemoGrid {
    shell: ShellEnvironment,
    hansa_path: PathBuf,
    submit_line: String,
}

impl DemoGrid {
    /// Starts a grid with the `hansa demo up` options `flags`. Each site has one node unless
    /// `flags` contains `--nodes`. Commands are sent to the first site.
    pub fn start_grid(shell: ShellEnvironment, options: &BenchArgs, flags: &str) -> Result<Self> {
        let submit_line = "qsub -o /dev/null -e /dev/null".into();
        let mut demo = Self { shell, hansa_path: options.resolve_hansa_path()?, submit_line };
        let nodes = if flags.contains("--nodes") {
            ""
        } else {
            &format!("--nodes 1 --cpus {NODE_CPU_COUNT}")
        };
        capture_stdout(&mut demo.build_demo_command(&format!("up {nodes} {flags}"))?)?;
        demo.shell.source_script(&fs::read_to_string(demo.shell.dir.join("grid/site1/env"))?)?;
        Ok(demo)
    }

    pub fn with_policy(self, extra_policy: &str) -> Result<Self> {
        let policy = capture_stdout(&mut self.shell.parse_command_line("hansa config show")?)?;
        fs::write(self.shell.dir.join("policy.toml"), policy + extra_policy)?;
        capture_stdout(&mut self.shell.parse_command_line("hansa config apply policy.toml")?)?;
        Ok(self)
    }

    /// Makes login shells use the default profile in /etc/skel. The caller's own profile can take
    /// 100 times longer.
    pub fn with_default_profile(mut self) -> Result<Self> {
        let login_shell_path =
            self.shell.write_script("login", "HOME=/etc/skel exec /bin/bash \"$@\"")?;
        self.submit_line += &format!(" -S {}", login_shell_path.display());
        Ok(self)
    }

    /// Writes `body` to a new script and builds a `qsub` command for it with `options`.
    pub fn build_submit_command(&self, options: &str, body: &str) -> Result<Command> {
        let mut command =
            self.shell.parse_command_line(&format!("{} {options}", self.submit_line))?;
        command.arg(self.shell.write_script(&format!("job-{}.sh", fastrand::u32(..)), body)?);
        Ok(command)
    }

    pub fn create_client(&self) -> Result<Client> {
        Ok(Client::from_socket_paths(env::split_paths(self.shell.get_variable(SOCKET_VARIABLE)?)))
    }

    pub fn get_server_directory(&self, site: u32) -> PathBuf {
        self.shell.dir.join(format!("grid/site{site}/server-1"))
    }

    /// Sends `request_line` (a method, a path and an optional JSON body) to the HTTP API. Returns
    /// an error unless it succeeds.
    pub fn send_http_request(&self, agent: &ureq::Agent, request_line: &str) -> Result<()> {
        let (method, rest) = request_line
            .split_once(' ')
            .context("request_line must contain a method and a path")?;
        let (path, body) = rest.split_once(' ').unwrap_or((rest, ""));
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.shell.get_variable("HANSA_URL")?))
            .header("authorization", format!("Bearer {}", self.shell.get_variable("HANSA_TOKEN")?))
            .header("content-type", "application/json");
        let response = agent.run(request.body(body)?);
        io::copy(
            &mut response.context(path.to_owned())?.into_body().into_reader(),
            &mut io::sink(),
        )?;
        Ok(())
    }

    /// Builds a `hansa demo` command with `arguments` for this grid's directory.
    pub fn build_demo_command(&self, arguments: &str) -> Result<Command> {
        let mut command = self.shell.build_command(&self.hansa_path)?;
        command
            .arg("demo")
            .args(arguments.split_whitespace())
            .arg("--dir")
            .arg(self.shell.dir.join("grid"));
        Ok(command)
    }
}

impl SchedulerInstance for DemoGrid {
    fn get_shell(&self) -> &ShellEnvironment {
        &self.shell
    }

    fn get_command_set(&self) -> CommandSet<'_> {
        CommandSet { submit: &self.submit_line, array: "-J", list: "qstat", status: "qstat -f" }
    }

    fn get_server_pid(&self) -> Result<Pid> {
        read_pid(self.get_server_directory(1).with_extension("pid"))
    }

    fn build_server_command(&self) -> Result<Command> {
        self.build_demo_command("start site1 server-1")
    }
}

impl Drop for DemoGrid {
    fn drop(&mut self) {
        if let Err(error) = self
            .build_demo_command("down")
            .and_then(|mut down_command| capture_stdout(&mut down_command))
        {
            eprintln!("{error:#}");
        }
    }
}
