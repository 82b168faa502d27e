//! Detects which of the site's VM images and networks are available on this node.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hansa_agent_core::AgentInput;
use hansa_model::policy::{VmConfig, VmImage};
use hansa_model::vm::{
    IMAGE_RESOURCE, VM_ADDRESS_RESOURCE, VM_NETWORK_RESOURCE, VM_SYSTEM_RESOURCE, VXLAN,
};
use hansa_model::{Resources, Text};
use nix::unistd::geteuid;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::{AgentContext, AgentEvent};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Polls the VM resources, because an image may be added or removed at any time.
pub async fn poll_vm_resources(context: Arc<AgentContext>, config: Arc<VmConfig>) {
    loop {
        let vm_config = config.clone();
        if let Ok(resources) = spawn_blocking(move || detect_vm_resources(&vm_config)).await {
            context.send_event(AgentEvent::StateMachine(AgentInput::VmResources(resources)));
        }
        if config.images.is_empty() {
            return;
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub fn detect_vm_resources(config: &VmConfig) -> Resources {
    let exists = |path: &Text| Path::new(path).is_file();
    let can_boot = |image: &VmImage| {
        let tools = [&config.qemu].into_iter().chain(image.disk.as_ref().map(|_| &config.qemu_img));
        tools.chain(image.iter_files().map(|entry| entry.1)).all(exists)
    };
    let images: Vec<_> = config.images.iter().filter(|entry| can_boot(entry.1)).collect();
    let can_create_taps = !images.is_empty() && geteuid().is_root();
    let vxlan = config.vxlan.as_ref().filter(|_| can_create_taps);
    let address = vxlan
        .and_then(|config| hansa_vm::find_interface_address(&config.interfaces))
        .map(|ip_address| ip_address.to_string());
    let bridges = config
        .bridges
        .keys()
        .map(Text::as_str)
        .filter(|bridge| can_create_taps && hansa_vm::has_interface(bridge));
    let lists: [(&str, Vec<&str>); 4] = [
        (
            IMAGE_RESOURCE,
            images.iter().filter(|entry| entry.1.agent).map(|entry| entry.0.as_str()).collect(),
        ),
        (VM_SYSTEM_RESOURCE, images.iter().map(|entry| entry.0.as_str()).collect()),
        (VM_NETWORK_RESOURCE, address.iter().map(|_| VXLAN).chain(bridges).collect()),
        (VM_ADDRESS_RESOURCE, address.iter().map(String::as_str).collect()),
    ];
    let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
    lists.map(|(name, list)| (name.into(), list.join(",").into())).collect()
}
