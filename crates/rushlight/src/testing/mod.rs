//! Reference devices and plan reports for tests. None of this is part of the stable API.

mod clock;
mod cramped;
mod graphics;
mod hooked;
mod report;

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::Ordering;

use rushlight_ir::{self as ir, Backend, Graph};

pub use self::clock::{Clock, scripted_clock};
pub use self::graphics::wgpu;
#[cfg(feature = "wgpu")]
pub use self::graphics::{wgpu_with_buffers_of, wgpu_with_memory_of, wgpu_with_tensor_cores};
use self::hooked::Hooked;
pub use self::hooked::{Failure, Stage, unreliable};
pub use self::report::{PlanReport, last_plan};
use crate::Device;
#[cfg(not(target_family = "wasm"))]
pub use crate::comm::faults::{Fault, FaultSite, Faults};

/// A device that evaluates each op naively in f64, without the compiler.
pub fn oracle() -> Device {
    Device::from_backend(ir::oracle::open(), Vec::new())
}

/// A device that plans as an H100 would and counts memory, but runs nothing. Reads give zeros.
pub fn dry_run() -> Device {
    Device::from_backend(ir::dry::open(&rushlight_cuda::OFFLINE_H100), Vec::new())
}

/// A CPU that plans under very low limits, declines most attention as a GPU would, and offloads.
pub fn cramped() -> Device {
    let backend = rushlight_cpu::open_planned_as(&cramped::Cramped).expect("the CPU opens");
    let mut hooked = Hooked::new("cramped", backend);
    hooked.host = rushlight_cpu::open().ok();
    hooked.into_device()
}

/// A fresh device of each kind that a test should run on.
///
/// These are `cpu` and [`cramped`], then `cuda` if there is a GPU, or else `nvrtc` if that library
/// is found: a CPU that also compiles each step's CUDA kernels. Last comes `wgpu`.
///
/// The comma list `RUSHLIGHT_TEST_DEVICES` chooses among those, `oracle`, `wgpu-default` (the same
/// adapter under WebGPU's default limits, with no optional feature) and `gl`.
///
/// # Panics
/// If one that the comma list `RUSHLIGHT_TEST_REQUIRE` names is missing.
pub fn devices() -> Vec<Device> {
    static SKIPPED_CUDA: Once = Once::new();
    static SKIPPED_NVRTC: Once = Once::new();
    let chosen = listed("RUSHLIGHT_TEST_DEVICES");
    let is_chosen = |name: &str| chosen.iter().any(|chosen| chosen == name);
    for name in &chosen {
        let known = ["oracle", "cpu", "cramped", "cuda", "nvrtc", "wgpu", "wgpu-default", "gl"];
        assert!(
            known.contains(&name.as_str()),
            "RUSHLIGHT_TEST_DEVICES: {name:?} is not in {known:?}"
        );
    }
    let mut devices = Vec::new();
    if is_chosen("oracle") {
        devices.push(oracle());
    }
    if chosen.is_empty() || is_chosen("cpu") {
        devices.push(Device::cpu().expect("the CPU opens"));
    }
    if chosen.is_empty() || is_chosen("cramped") {
        devices.push(cramped());
    }
    if chosen.is_empty() || is_chosen("cuda") {
        devices.extend(unless_missing("cuda", &SKIPPED_CUDA, Device::cuda(0)));
    }
    let has_gpu = devices.iter().any(|device| device.info().backend() == "cuda");
    if (chosen.is_empty() && !has_gpu) || is_chosen("nvrtc") {
        devices.extend(unless_missing(
            "nvrtc",
            &SKIPPED_NVRTC,
            rushlight_cpu::open().and_then(with_nvrtc),
        ));
    }
    for name in graphics::NAMES {
        if is_chosen(name) || (chosen.is_empty() && name == "wgpu") {
            devices.extend(wgpu(name));
        }
    }
    devices
}

fn listed(variable: &str) -> Vec<String> {
    let list = std::env::var(variable).unwrap_or_default();
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect()
}

fn unless_missing(
    name: &str,
    told: &Once,
    device: Result<Device, impl ToString>,
) -> Option<Device> {
    let reason = match device {
        Ok(device) => return Some(device),
        Err(error) => error.to_string(),
    };
    let is_required = listed("RUSHLIGHT_TEST_REQUIRE").iter().any(|required| required == name);
    assert!(!is_required, "RUSHLIGHT_TEST_REQUIRE names {name}, which is missing: {reason}");
    // The test harness would hide `eprintln!` in a test that passes.
    told.call_once(|| drop(writeln!(std::io::stderr(), "skipped the tests on {name}: {reason}")));
    None
}

/// A [`dry_run`] that also compiles each step's CUDA kernels, if NVRTC is found.
pub fn dry_run_with_nvrtc() -> Option<Device> {
    static SKIPPED: Once = Once::new();
    unless_missing("nvrtc", &SKIPPED, with_nvrtc(ir::dry::open(&rushlight_cuda::OFFLINE_H100)))
}

fn with_nvrtc(inner: Box<dyn Backend>) -> ir::Result<Device> {
    rushlight_cuda::check_compiles(&Graph::default())?;
    let mut hooked = Hooked::new("nvrtc", inner);
    hooked.on_compile = rushlight_cuda::check_compiles;
    Ok(hooked.into_device())
}

/// How many of the plans that `device` was given ahead no step has asked for.
pub fn unclaimed_plans(device: &Device) -> usize {
    device.engine().plans.ahead.unclaimed()
}

/// How many recorded nodes of `device` are alive.
pub fn live_nodes(device: &Device) -> usize {
    device.shared().live_nodes.load(Ordering::Relaxed)
}
