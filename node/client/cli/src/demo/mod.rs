//! A demo grid on one machine: real servers and agents on loopback, running as the current user.

mod grid;
mod process;
mod setup;
mod walkthrough;

use std::path::PathBuf;

use anyhow::{Context, Result};
use hansa_model::{NodeName, SiteName};

use self::grid::{Grid, TopologyOptions};
use crate::output::{print_line, quote_for_shell};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct DemoArgs {
    /// Leave the grid running after the walkthrough, with a sample workload
    #[arg(long)]
    keep: bool,
    #[command(subcommand)]
    action: Option<DemoCommand>,
}

#[derive(clap::Subcommand)]
enum DemoCommand {
    /// Start a grid and leave it running. Running it again restarts any stopped daemon
    Up {
        #[command(flatten)]
        directory_option: DirectoryOption,
        #[command(flatten)]
        topology_options: TopologyOptions,
    },
    /// Stop all processes of a grid, including jobs, and keep its state
    Down(DirectoryOption),
    /// Restart a single server or agent
    Start {
        #[command(flatten)]
        directory_option: DirectoryOption,
        site: SiteName,
        /// `server-1`, or a node's name
        name: String,
    },
    /// Add a node to a site
    AddNode {
        #[command(flatten)]
        directory_option: DirectoryOption,
        site: SiteName,
        name: NodeName,
        /// Options of `hansa agent`, such as --cpus 16 --gpus 2
        #[arg(last = true)]
        options: Vec<String>,
    },
}

#[derive(clap::Args)]
struct DirectoryOption {
    /// The grid's directory
    #[arg(long)]
    dir: PathBuf,
}

impl DemoArgs {
    pub fn run_command(self) -> Result<()> {
        match self.action {
            None => walkthrough::run_walkthrough(self.keep),
            Some(DemoCommand::Up { directory_option, topology_options }) => {
                let mut grid = Grid::open_or_create(&directory_option.dir, &topology_options)?;
                setup::start_grid(&mut grid)?;
                print_line(format_instructions(&grid)?)
            }
            Some(DemoCommand::Down(option)) => setup::stop_grid(&Grid::open_existing(&option.dir)?),
            Some(DemoCommand::Start { directory_option, site, name }) => {
                let grid = Grid::open_existing(&directory_option.dir)?;
                let mut daemons = grid.list_daemons().into_iter();
                let daemon = daemons.find(|daemon| daemon.site == site && daemon.name == name);
                let daemon =
                    daemon.with_context(|| format!("site {site} has no daemon named {name}"))?;
                setup::start_daemons(&grid, &[daemon])
            }
            Some(DemoCommand::AddNode { directory_option, site, name, options }) => {
                setup::add_node(
                    &mut Grid::open_existing(&directory_option.dir)?,
                    site,
                    name,
                    options,
                )
            }
        }
    }
}

fn create_dashboard_link(grid: &Grid) -> Result<String> {
    crate::user::create_sign_in_link(&mut grid.create_client(&grid.list_sites()[0]))
}

fn format_instructions(grid: &Grid) -> Result<String> {
    let link = create_dashboard_link(grid)?;
    let sites: Vec<_> = grid.list_sites().iter().map(SiteName::to_string).collect();
    let (sites, directory) = (sites.join(", "), quote_for_shell(grid.directory())?);
    Ok(format!(
        "The grid is up: {sites}\nIts dashboard: {link}\n\n  \
         . {directory}/site1/env\n  \
         echo hostname | qsub\n  \
         hansa jobs --all\n  \
         hansa demo down --dir {directory}"
    ))
}
