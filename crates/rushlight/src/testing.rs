//! Reference devices and plan reports for tests. None of this is part of the stable API.

mod clock;
mod cramped;
mod graphics;

use std::io::Write;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once};

use rushlight_ir::backend::{self, Bindings, Buffer, Download, MemoryUse, Program};
use rushlight_ir::library::Library;
use rushlight_ir::plan::Action;
use rushlight_ir::{self as ir, Backend, Graph, Plan};

pub use self::clock::{Clock, scripted_clock};
pub use self::graphics::wgpu;
#[cfg(feature = "wgpu")]
pub use self::graphics::{wgpu_with_buffers_of, wgpu_with_memory_of, wgpu_with_tensor_cores};
use crate::Device;
#[cfg(not(target_family = "wasm"))]
pub use crate::comm::faults::{Fault, FaultSite, Faults};
use crate::engine::lock;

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
    let info = backend::DeviceInfo { id: "cramped".into(), ..backend.info().clone() };
    let (failure, host) = (Failure::default(), rushlight_cpu::open().ok());
    let hooked = Hooked { inner: backend, info, on_compile: |_| Ok(()), failure, host };
    Device::from_backend(Box::new(hooked), Vec::new())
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
    let mut devices = Vec::from_iter(is_chosen("oracle").then(oracle));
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
    let info = backend::DeviceInfo { id: "nvrtc".into(), ..inner.info().clone() };
    let hooked = Hooked {
        inner,
        info,
        on_compile: rushlight_cuda::check_compiles,
        failure: Failure::default(),
        host: None,
    };
    Ok(Device::from_backend(Box::new(hooked), Vec::new()))
}

/// An oracle, and a switch that makes its next compilation or launch fail.
pub fn unreliable() -> (Device, Failure) {
    let (inner, failure) = (ir::oracle::open(), Failure::default());
    let info = inner.info().clone();
    let hooked =
        Hooked { inner, info, on_compile: |_| Ok(()), failure: failure.clone(), host: None };
    (Device::from_backend(Box::new(hooked), Vec::new()), failure)
}

/// The switch of an [`unreliable`] device.
#[derive(Clone, Debug, Default)]
pub struct Failure(Arc<Mutex<Option<Stage>>>);

/// Where an [`unreliable`] device fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The device cannot compile the step.
    Compile,
    /// The device runs out of memory before it launches anything.
    Prepare,
    /// The device reports a failure after it has written to the step's buffers.
    Launch,
}

impl Failure {
    /// Makes the device fail once, when it next reaches `stage`.
    pub fn at(&self, stage: Stage) {
        *lock(&self.0) = Some(stage);
    }

    fn reach(&self, stage: Stage) -> ir::Result<()> {
        match lock(&self.0).take_if(|chosen| *chosen == stage) {
            None => Ok(()),
            Some(Stage::Compile) => Err(ir::Error::Unsupported("compiling failed".into())),
            Some(Stage::Prepare) => Err(ir::Error::OutOfMemory { requested: 1, free: None }),
            Some(Stage::Launch) => Err(ir::Error::Failed("the launch failed".into())),
        }
    }
}

/// Another back end, with more ways to fail.
struct Hooked {
    inner: Box<dyn Backend>,
    info: backend::DeviceInfo,
    on_compile: fn(&Graph) -> ir::Result<()>,
    failure: Failure,
    /// A second CPU, whose buffers pass for the host's.
    host: Option<Box<dyn Backend>>,
}

impl Backend for Hooked {
    fn info(&self) -> &backend::DeviceInfo {
        &self.info
    }

    fn memory(&self) -> MemoryUse {
        self.inner.memory()
    }

    fn free_bytes(&self) -> Option<usize> {
        self.inner.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> ir::Result<Buffer> {
        self.inner.allocate(bytes)
    }

    fn offloads(&self) -> bool {
        self.host.is_some() || self.inner.offloads()
    }

    fn allocate_on_host(&self, bytes: usize) -> ir::Result<Buffer> {
        match &self.host {
            Some(host) => host.allocate(bytes),
            None => self.inner.allocate_on_host(bytes),
        }
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> ir::Result<()> {
        self.inner.upload(buffer, offset, data)
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> ir::Result<Box<dyn Download>> {
        self.inner.download(buffer, bytes)
    }

    fn clear_fault(&self) -> ir::Result<()> {
        self.inner.clear_fault()
    }

    fn plan(&self, graph: &Graph) -> ir::Result<Plan> {
        self.inner.plan(graph)
    }

    fn prepare(&self, graph: &Graph, plan: Plan) -> ir::Result<Box<dyn Program>> {
        self.failure.reach(Stage::Compile)?;
        (self.on_compile)(graph)?;
        Ok(Box::new(HookedProgram(self.inner.prepare(graph, plan)?, self.failure.clone())))
    }
}

struct HookedProgram(Box<dyn Program>, Failure);

impl Program for HookedProgram {
    fn plan(&self) -> &Plan {
        self.0.plan()
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> ir::Result<()> {
        self.1.reach(Stage::Prepare)?;
        self.0.run(bindings)?;
        self.1.reach(Stage::Launch)
    }

    fn warm_up(&mut self, bindings: &Bindings<'_>) -> ir::Result<()> {
        self.0.warm_up(bindings)
    }

    fn run_timed(&mut self, bindings: &Bindings<'_>) -> ir::Result<Vec<ir::streams::Span>> {
        self.1.reach(Stage::Prepare)?;
        let spans = self.0.run_timed(bindings)?;
        self.1.reach(Stage::Launch).map(|()| spans)
    }
}

/// What a plan is made of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PlanReport {
    /// The plan, printed.
    pub text: String,
    /// The number of nodes in the recorded graph.
    pub nodes: usize,
    /// The number of steps of all kinds.
    pub steps: usize,
    /// The number of launches of fused kernels.
    pub kernels: usize,
    /// The number of launches of matrix products.
    pub matmuls: usize,
    /// The number of collectives.
    pub collectives: usize,
    /// For each gather, the products before it.
    pub matmuls_before_gathers: Vec<usize>,
    /// The same for each sum over the ranks.
    pub matmuls_before_sums: Vec<usize>,
    /// The number of passes of convolutions.
    pub convolutions: usize,
    /// The number of fused attentions.
    pub attentions: usize,
    /// The number of fused attention gradients.
    pub attention_grads: usize,
    /// The number of matrices that are rounded to 8 bits.
    pub narrowings: usize,
    /// The number of index-adds.
    pub index_adds: usize,
    /// The number of times that rows are put into place.
    pub puts: usize,
    /// The number of sorts.
    pub sorts: usize,
    /// The number of the user's own kernels.
    pub customs: usize,
    /// The number of plain copies.
    pub copies: usize,
    /// The number of fills.
    pub fills: usize,
    /// The variables whose new value is computed elsewhere and then copied into place.
    pub state_copies: usize,
    /// The scratch memory that a run needs.
    pub arena_bytes: usize,
    /// The same on the host.
    pub host_bytes: usize,
    /// Why each library op that the device declined was expanded.
    pub fallbacks: Vec<String>,
    /// The warning about each huge product that could not go by chunks.
    pub kept_whole: Vec<String>,
}

/// The plan that `device` ran last. Reading a tensor that a step returned runs none.
///
/// # Panics
/// If it has run none.
pub fn last_plan(device: &Device) -> PlanReport {
    let mut engine = device.engine();
    let nodes = engine.plans.selected_graph().nodes.len();
    let plan = engine.plans.selected().plan();
    let mut report = PlanReport {
        text: plan.to_string(),
        nodes,
        state_copies: plan.state_copies,
        arena_bytes: plan.arenas.iter().sum(),
        host_bytes: plan.host_bytes,
        fallbacks: plan.fallbacks.clone(),
        kept_whole: plan.kept_whole.clone(),
        ..PlanReport::default()
    };
    for step in plan.steps.iter().filter(|step| !step.action.is_poison()) {
        report.steps += 1;
        *match &step.action {
            Action::Kernel { .. } | Action::Twins { .. } => &mut report.kernels,
            Action::Matmul(_) | Action::Abreast(_) | Action::FusedMatmul(_) => &mut report.matmuls,
            Action::Narrow(_) => &mut report.narrowings,
            Action::Library(call) => match call.op {
                Library::Convolution(_) => &mut report.convolutions,
                Library::PackedProduct(_)
                | Library::GroupedProduct(_)
                | Library::GroupedOuter(_) => &mut report.matmuls,
                Library::PutRows(_) => &mut report.puts,
                Library::Attention(_)
                | Library::PagedAttention(_)
                | Library::DeltaRule(_)
                | Library::DeltaSteps(_) => &mut report.attentions,
                Library::AttentionGrad(_) | Library::DeltaRuleGrad(_) => {
                    &mut report.attention_grads
                }
                Library::IndexAdd(_) => &mut report.index_adds,
                Library::Collective(op) => {
                    match op.reduces() {
                        true => report.matmuls_before_sums.push(report.matmuls),
                        false => report.matmuls_before_gathers.push(report.matmuls),
                    }
                    &mut report.collectives
                }
                Library::Sort(_) => &mut report.sorts,
                Library::Custom(_) => &mut report.customs,
            },
            Action::Copy { .. } => &mut report.copies,
            Action::Fill { .. } => &mut report.fills,
        } += 1;
    }
    report
}

/// How many of the plans that `device` was given ahead no step has asked for.
pub fn unclaimed_plans(device: &Device) -> usize {
    device.engine().plans.ahead.unclaimed()
}

/// How many recorded nodes of `device` are alive.
pub fn live_nodes(device: &Device) -> usize {
    device.shared().live_nodes.load(Ordering::Relaxed)
}
