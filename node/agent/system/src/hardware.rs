//! Detects the host's hardware, for the values that the operator has not configured.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use hansa_model::policy::parse_gpu_capability;
use hansa_model::{ByteSize, Gpu, Hardware, Resources, Text};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::statvfs::statvfs;
use nix::sys::sysinfo::sysinfo;
use nix::unistd::{Pid, User, geteuid, gethostname};
use serde::{Deserialize, Serialize};

/// A GPU that can be allocated to a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuDevice {
    /// The entry in `CUDA_VISIBLE_DEVICES`. A UUID, because indexes shift when other GPUs are
    /// hidden.
    pub id: String,
    /// The N of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub gpu: Gpu,
}

pub fn get_hostname() -> io::Result<String> {
    Ok(gethostname()?.to_string_lossy().into_owned())
}

pub fn count_cpus() -> u32 {
    let allowed_cpus = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| allowed_cpus.is_set(cpu) == Ok(true)).count().max(1) as u32
}

/// Returns the one-minute load average, in hundredths.
pub fn get_load_average() -> u32 {
    sysinfo().map_or(0, |info| (info.load_average().0 * 100.0) as u32)
}

/// Returns the host's GPUs, padded with placeholder devices up to `configured_count`.
pub fn detect_gpus(configured_count: Option<u32>) -> Vec<GpuDevice> {
    let drivers = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let details: Vec<_> =
        drivers.map(|dir| read_file_or_empty(dir.path().join("information"))).collect();
    let mut devices = parse_gpu_devices(&query_nvidia_smi("uuid,memory.total,name"), &details);
    devices.extend((devices.len()..configured_count.unwrap_or(0) as usize).map(|number| {
        GpuDevice {
            id: number.to_string(),
            minor: Path::new(&format!("/dev/nvidia{number}")).exists().then_some(number as u32),
            gpu: Gpu { model: "declared".into(), mem: ByteSize::ZERO },
        }
    }));
    devices
}

/// Returns the `nvidia-smi` output for `fields`, one line per GPU. Empty if there is no driver.
fn query_nvidia_smi(fields: &str) -> String {
    let query = [&format!("--query-gpu={fields}"), "--format=csv,noheader,nounits"];
    let listing = Command::new("nvidia-smi").args(query).output().map(|output| output.stdout);
    String::from_utf8_lossy(&listing.unwrap_or_default()).into_owned()
}

/// Returns the lowest compute capability of all GPUs, because a job may be allocated any of them.
fn get_min_compute_capability() -> Option<Text> {
    let listing = query_nvidia_smi("compute_cap");
    let versions =
        listing.lines().filter_map(|line| Some((parse_gpu_capability(line)?, line.trim())));
    versions.min().map(|(_, version)| version.into())
}

fn parse_gpu_devices(listing: &str, details: &[String]) -> Vec<GpuDevice> {
    let parse_device = |line: &str| {
        let mut fields = line.splitn(3, ',').map(str::trim);
        let (id, mebibytes, model) = (fields.next()?, fields.next()?, fields.next()?);
        let detail = details.iter().find(|detail| find_field(detail, "GPU UUID", ':') == Some(id));
        let minor = detail.and_then(|detail| find_field(detail, "Device Minor", ':')?.parse().ok());
        let gpu =
            Gpu { model: model.into(), mem: ByteSize::from_mib(mebibytes.parse().unwrap_or(0)) };
        id.starts_with("GPU-").then(|| GpuDevice { id: id.into(), minor, gpu })
    };
    listing.lines().filter_map(parse_device).collect()
}

/// Operator-configured values that override the detected ones.
pub struct HardwareOverrides {
    pub cpus: Option<u32>,
    pub mem: Option<ByteSize>,
    pub gpus: Option<u32>,
}

pub fn detect_hardware(
    overrides: &HardwareOverrides,
    devices: &[GpuDevice],
    scratch_roots: &BTreeMap<Text, PathBuf>,
) -> io::Result<Hardware> {
    let mut resources = detect_system_resources();
    resources.extend(
        devices
            .first()
            .and_then(|_| get_min_compute_capability())
            .map(|capability| ("gpu_cap".into(), capability)),
    );
    for (kind, dir) in scratch_roots {
        let space = statvfs(dir)?;
        let mebibytes = (space.blocks_available() * space.fragment_size()) >> 20;
        resources.insert(kind.clone(), ByteSize::from_mib(mebibytes).to_string().into());
    }
    let user = if geteuid().is_root() { None } else { User::from_uid(geteuid())? };
    let gpu_count = overrides.gpus.map_or(devices.len(), |count| count as usize);
    Ok(Hardware {
        host: get_hostname()?.into(),
        ncpus: overrides.cpus.unwrap_or_else(count_cpus),
        mem: overrides.mem.unwrap_or(ByteSize::from_mib(sysinfo()?.ram_total() >> 20)),
        gpus: devices.iter().take(gpu_count).map(|device| device.gpu.clone()).collect(),
        resources,
        only_user: user.map(|user| user.name.parse()).transpose().map_err(io::Error::other)?,
    })
}

fn detect_system_resources() -> Resources {
    let (os_release, cpu_info) =
        (read_file_or_empty("/etc/os-release"), read_file_or_empty("/proc/cpuinfo"));
    let os_family = find_field(&os_release, "ID", '=');
    let version = find_field(&os_release, "VERSION_ID", '=')
        .and_then(|version_id| version_id.split('.').next());
    let os = os_family.map(|family| format!("{family}{}", version.unwrap_or("")));
    let vendor = find_field(&cpu_info, "vendor_id", ':').map(|vendor| match vendor {
        "GenuineIntel" => "intel",
        "AuthenticAMD" => "amd",
        other => other,
    });
    // PBS reports every architecture as "linux", and many scripts request that value.
    let arch = format!("{},linux", env::consts::ARCH);
    let detected = [
        ("arch", Some(arch.as_str())),
        ("os", os.as_deref()),
        ("osfamily", os_family),
        ("cpu_vendor", vendor),
        ("scratch_shm", Path::new(SHARED_MEMORY_DIR).is_dir().then_some("true")),
    ];
    detected.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect()
}

/// The directory of the `scratch_shm` resource.
pub const SHARED_MEMORY_DIR: &str = "/dev/shm";

/// Reads a system file. Returns an empty string if it cannot be read.
pub fn read_file_or_empty(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// Returns the value on the first line of `text` that has the form `name<separator>value`.
pub fn find_field<'a>(text: &'a str, name: &str, separator: char) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    Some(pairs.find(|(key, _)| key.trim() == name)?.1.trim().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_gpu_devices_matches_uuid_to_device_minor() {
        let listing = "GPU-aa, 81559, NVIDIA H100 80GB HBM3\nGPU-bb, [N/A], Odd, one\n";
        let details = ["Model: \t x\nGPU UUID: \t GPU-aa\nDevice Minor: \t 3\n".to_owned()];
        let devices = parse_gpu_devices(listing, &details);
        let actual: Vec<_> =
            devices.iter().map(|device| (&*device.id, device.minor, device.gpu.mem)).collect();
        assert_eq!(
            actual,
            [("GPU-aa", Some(3), ByteSize::from_mib(81559)), ("GPU-bb", None, ByteSize(0))]
        );
        assert_eq!(parse_gpu_devices("NVIDIA-SMI has failed, sorry, really", &[]), []);
    }
}
