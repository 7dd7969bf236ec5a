//! What the operating system says about the processor and its memory.

use std::num::NonZero;
use std::path::Path;
use std::{env, fs, thread};

use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Error, Result};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

const MOST_THREADS: usize = 1024;

/// Describes the CPU without opening it.
pub fn info() -> DeviceInfo {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted).ok();
    let cpu = system.as_ref().and_then(|system| system.cpus().first());
    let known = |text: &str| (!text.trim().is_empty()).then(|| text.trim().to_owned());
    let name = cpu.and_then(|cpu| known(cpu.brand()));
    let vendor = cpu.and_then(|cpu| match cpu.vendor_id() {
        "AuthenticAMD" => known("AMD"),
        "GenuineIntel" => known("Intel"),
        other => known(other),
    });
    DeviceInfo {
        id: "cpu".into(),
        other_ids: Vec::new(),
        name: name.unwrap_or_else(|| format!("{} processor", env::consts::ARCH)),
        backend: "cpu",
        vendor,
        kind: "cpu",
        memory_bytes: memory().map(|memory| memory.total),
        fast_bf16: false,
        compute_capability: None,
    }
}

/// How many threads to compute on.
pub fn threads() -> Result<usize> {
    match env::var_os("RUSHLIGHT_THREADS").filter(|text| !text.is_empty()) {
        Some(text) => parse_threads(&text.to_string_lossy()),
        None => Ok(thread::available_parallelism().map_or(1, NonZero::get)),
    }
}

fn parse_threads(text: &str) -> Result<usize> {
    match text.trim().parse() {
        Ok(count @ 1..=MOST_THREADS) => Ok(count),
        _ => Err(Error::Unavailable(format!(
            "RUSHLIGHT_THREADS is {text:?}; set it to a number from 1 to {MOST_THREADS}, \
             or unset it to use every core"
        ))),
    }
}

/// Amounts of memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total: usize,
    /// What this process could still fill without being killed.
    pub available: usize,
}

impl Memory {
    fn new(total: u64, available: u64) -> Memory {
        let bytes = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
        Memory { total: bytes(total), available: bytes(available) }
    }

    fn within(self, limit: Memory) -> Memory {
        Memory {
            total: self.total.min(limit.total),
            available: self.available.min(limit.available),
        }
    }
}

/// The machine's memory, as far as this process's control groups let it be used.
pub fn memory() -> Option<Memory> {
    measure(|system| {
        // macOS compresses pages and adds swap on demand, so its figure for free memory is no limit.
        let is_elastic = cfg!(target_os = "macos");
        let available = if is_elastic { system.total_memory() } else { system.available_memory() };
        available.saturating_add(system.free_swap())
    })
}

/// What this process could still fill without swapping.
pub fn free_bytes() -> Option<usize> {
    measure(System::available_memory).map(|memory| memory.available)
}

/// What this process has filled, where Linux tells.
pub fn resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<usize>().ok()? << 10)
}

fn measure(available: fn(&System) -> u64) -> Option<Memory> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let total = NonZero::new(system.total_memory())?.get();
    let machine = Memory::new(total, available(&system));
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = group_limits(Path::new("/sys/fs/cgroup"), &membership);
    Some(limits.into_iter().fold(machine, Memory::within))
}

/// Where one version of Linux's control groups keeps its figures.
struct GroupFiles {
    folder: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count file pages, which the kernel drops before it kills.
    reclaimable: [&'static str; 2],
}

const VERSION_1: GroupFiles = GroupFiles {
    folder: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};

const VERSION_2: GroupFiles = GroupFiles {
    folder: "",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};

/// The limits of the groups that `membership` lists, and of the groups above them.
fn group_limits(mount: &Path, membership: &str) -> Vec<Memory> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let (files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (VERSION_2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => {
                (VERSION_1, group)
            }
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(groups.filter_map(|group| files.read(&mount.join(files.folder).join(group))));
    }
    limits
}

impl GroupFiles {
    fn read(&self, group: &Path) -> Option<Memory> {
        let text = |name| fs::read_to_string(group.join(name)).unwrap_or_default();
        let limit: u64 = text(self.limit).trim().parse().ok()?;
        let usage: u64 = text(self.usage).trim().parse().unwrap_or(0);
        let reclaimable: u64 = text("memory.stat")
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(name, _)| self.reclaimable.contains(name))
            .filter_map(|(_, bytes)| bytes.parse::<u64>().ok())
            .sum();
        Some(Memory::new(limit, limit.saturating_sub(usage.saturating_sub(reclaimable))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_count_must_be_a_sensible_number() {
        assert_eq!(parse_threads(" 3").unwrap(), 3);
        for text in ["0", "-1", "many", "1.5", "100000"] {
            let message = parse_threads(text).unwrap_err().to_string();
            assert!(message.contains("RUSHLIGHT_THREADS") && message.contains(text), "{message}");
        }
    }

    #[test]
    fn limits_come_from_outer_groups_too_and_file_pages_count_as_free() {
        let mount = env::temp_dir().join(format!("rushlight-groups-{}", std::process::id()));
        for (name, text) in [
            ("job/task/memory.max", "max\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            ("job/memory.stat", "anon 400\nactive_file 100\ninactive_file 200\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "450\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 30\n"),
        ] {
            fs::create_dir_all(mount.join(name).parent().unwrap()).unwrap();
            fs::write(mount.join(name), text).unwrap();
        }
        let limits = group_limits(&mount, "5:cpu:/job\n4:memory:/not/mounted\n0::/job/task\n");
        fs::remove_dir_all(mount).unwrap();
        assert_eq!(limits, [Memory::new(500, 80), Memory::new(1000, 600)]);
    }
}
