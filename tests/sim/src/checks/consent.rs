//! Checks every output of every site against the queue consent of the operators and the site list
//! of each job.

use hansa_api::ServerToAgentMessage;
use hansa_model::{QueueName, SiteName, SiteSelection};
use hansa_protocol::{DispatchMessage, FeedItem, FeedMessage, PeerMessage};
use hansa_site::SiteOutput;

use super::{CheckResult, Guarantee};
use crate::simulator::Simulator;

const GUARANTEE: Guarantee = Guarantee::Consent;

/// Checks an `output` of the replica on `server`, and records the queue of each advertised class.
pub(crate) fn check_output_consent(
    simulator: &mut Simulator,
    server: usize,
    output: &SiteOutput,
) -> CheckResult {
    match output {
        SiteOutput::ToPeer { site, message: PeerMessage::Feed(FeedMessage::Delta(delta)) } => {
            for item in &delta.items {
                let FeedItem::Advert(advert) = item else { continue };
                let class = &advert.class;
                simulator
                    .oracle
                    .consent
                    .class_queues
                    .insert(class.compute_id(), class.queue.clone());
                check_sender_consent(simulator, server, site, &class.queue, "an advert")?;
                check_site_allowed(&class.request.sites, site, "an advert")?;
            }
        }
        SiteOutput::ToPeer { site, message: PeerMessage::Dispatch(message) } => match message {
            DispatchMessage::Claim { classes, .. } => {
                for id in classes {
                    let queue = &simulator.oracle.consent.class_queues[id];
                    check_sender_consent(simulator, server, site, queue, "a claim")?;
                }
            }
            // The placeholder in a withdrawn grant has no queue.
            DispatchMessage::Grant { job, .. } if let Some(queue) = &job.spec.queue => {
                check_sender_consent(simulator, server, site, queue, "a grant")?;
                check_site_allowed(&job.spec.request.sites, site, "a grant")?;
            }
            _ => {}
        },
        // A withdrawal does not stop an attempt that was granted earlier, so a launch is checked
        // against the queues agreed at pairing.
        SiteOutput::ToAgent { message: ServerToAgentMessage::Launch { launch, .. }, .. } => {
            let job = simulator.oracle.get_job_by_name(&launch.assignment.spec.name);
            let (executor, consent) = (simulator.servers[server].site, &simulator.oracle.consent);
            let (queue, attempt) = (&launch.assignment.class.queue, &launch.assignment.attempt);
            check_site_allowed(
                &job.spec.request.sites,
                &simulator.sites[executor].name,
                "a launch",
            )?;
            require!(
                consent.was_agreed(job.site, executor, queue)
                    && consent.was_agreed(executor, job.site, queue),
                "site {executor} launches {} of the unshared queue {queue}",
                attempt.job
            );
        }
        _ => {}
    }
    Ok(())
}

fn check_sender_consent(
    simulator: &Simulator,
    server: usize,
    receiver: &SiteName,
    queue: &QueueName,
    message_kind: &str,
) -> CheckResult {
    let (server, consent) = (&simulator.servers[server], &simulator.oracle.consent);
    let peer = simulator.sites.iter().position(|site| site.name == *receiver);
    let pair = (server.site, peer.expect("a message's receiver must be a site"));
    // A restore from an earlier backup loses an acknowledged withdrawal.
    let has_withdrawal = server.replica.as_ref().is_some_and(|replica| {
        let policy = replica.get_site().get_policy();
        policy.get_peer_term(receiver, |terms| terms.queues.as_ref()).is_some()
    });
    let is_withdrawn = has_withdrawal && consent.acknowledged_withdrawals.contains(&pair);
    require!(
        consent.was_agreed(pair.0, pair.1, queue) && !is_withdrawn,
        "{} sends {receiver} {message_kind} for the unshared queue {queue}",
        server.name
    );
    Ok(())
}

fn check_site_allowed(sites: &SiteSelection, site: &SiteName, message_kind: &str) -> CheckResult {
    require!(sites.allows_site(site), "{site} receives {message_kind} of a job with site={sites}");
    Ok(())
}
