//! `hansa peer`: adds, trusts and removes peer sites.

use std::thread;
use std::time::Instant;

use anyhow::Result;
use hansa_api::{JoinRole, OperatorRequest, PeerState, SiteView};
use hansa_client::Client;
use hansa_model::{QueueName, QueueSet, SiteName, join_queue_names};

use super::node::print_affected_ids;
use super::{CONNECTION_POLL_INTERVAL, CONNECTION_WAIT_TIMEOUT, InviteArgs, declare_lost};
use crate::input::TokenSource;
use crate::output::{print_line, print_notice};

#[derive(clap::Subcommand)]
pub enum PeerCommand {
    /// Print an invitation with which one other site can pair with the local site
    ///
    /// The joining site connects to the inviting site, so invite from the site that accepts inbound
    /// connections.
    Invite {
        #[command(flatten)]
        invite: InviteArgs,
        /// The global queues to offer [default: the default queue]
        #[arg(long = "queue", value_name = "QUEUE", value_delimiter = ',', num_args = 1..)]
        queues: Option<Vec<QueueName>>,
        /// Also trust the sites that the invited site has paired with
        #[arg(long)]
        trust_vouched: bool,
    },
    /// Pair with the site that issued an invitation, which is read from standard input unless given
    Join {
        /// The invitation. Other users can read it from the command line while the command runs
        #[arg(conflicts_with = "token_file")]
        invitation: Option<String>,
        #[command(flatten)]
        token: TokenSource,
        /// Accept only these of the offered queues [default: all that are global queues here]
        ///
        /// An invitation lists the offered queues after a colon. Without a list it offers grid.
        #[arg(long = "queue", value_name = "QUEUE", value_delimiter = ',')]
        queues: Option<Vec<QueueName>>,
        /// Also trust the sites that the inviting site has paired with
        #[arg(long)]
        trust_vouched: bool,
    },
    /// Trust the sites that a peer has paired with, now and later
    Trust {
        site: SiteName,
        /// Stop trusting the sites that the peer has paired with
        #[arg(long)]
        clear: bool,
    },
    /// Stop trusting a site and revoke its certificate
    Remove {
        site: SiteName,
        /// Remove the peer even if either site is running jobs for the other
        #[arg(long)]
        force: bool,
    },
    /// Declare that no local job is running at an unreachable site, so that those jobs end or are
    /// rerun
    ///
    /// If a job is still running at that site, two attempts of the job can overlap until the site
    /// reconnects.
    Lost { site: SiteName },
}

impl PeerCommand {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        match self {
            Self::Invite { invite, queues, trust_vouched: trust_endorsed } => {
                let queues = queues.map(QueueSet::from_iter);
                invite.run_command(client, JoinRole::Peer { trust_endorsed, queues })
            }
            Self::Join { invitation, token, queues, trust_vouched: trust_endorsed } => {
                let invitation = invitation.map_or_else(|| token.read_or_prompt(), Ok)?;
                let queues = queues.map(QueueSet::from_iter);
                let (site, queues) = client.join_peer(invitation, trust_endorsed, queues)?;
                let suffix =
                    if wait_for_peer(client, &site)? { "" } else { "; the link is not up yet" };
                print_line(format!("Paired with {site}{suffix}"))?;
                if let Some(queues) = queues {
                    print_notice(describe_accepted_queues(&site, &queues));
                }
                Ok(())
            }
            Self::Trust { site, clear } => {
                client.send_operator_request(OperatorRequest::TrustEndorsed {
                    site: site.clone(),
                    trust: !clear,
                })?;
                let negation = if clear { "no longer " } else { "" };
                print_line(format!("The sites that {site} vouches for are {negation}trusted"))
            }
            Self::Remove { site, force } => {
                let jobs = client.apply_operator_change(OperatorRequest::RemovePeer {
                    site: site.clone(),
                    force,
                })?;
                print_line(format!("{site} is removed, and its certificate revoked"))?;
                print_affected_ids("Attempts ended as lost", &jobs)
            }
            Self::Lost { site } => {
                let jobs = declare_lost(client, &OperatorRequest::PeerLost(site.clone()))?;
                print_line(format!("{site} is declared lost"))?;
                print_affected_ids("Attempts ended as lost", &jobs)
            }
        }
    }
}

fn describe_accepted_queues(site: &SiteName, queues: &QueueSet) -> String {
    if queues.is_empty() {
        format!("No offered queue is a global queue here; to share one, set peers.{site}.queues")
    } else {
        format!("Accepted queues: {}", join_queue_names(queues, ", "))
    }
}

/// Waits for the new peer's connection and site record, so that the operator's next command sees
/// the site. Returns `false` on timeout.
fn wait_for_peer(client: &mut Client, site: &SiteName) -> Result<bool> {
    let is_up = |view: &SiteView| {
        view.name == *site && view.state == PeerState::Up && view.record_age.is_some()
    };
    let started_at = Instant::now();
    while started_at.elapsed() < CONNECTION_WAIT_TIMEOUT {
        if client.list_sites()?.iter().any(is_up) {
            return Ok(true);
        }
        thread::sleep(CONNECTION_POLL_INTERVAL);
    }
    Ok(false)
}
