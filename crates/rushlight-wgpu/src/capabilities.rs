//! What plans and shaders must know about a device.

use rushlight_ir::backend::Limits;
use rushlight_ir::plan::BUFFER_ALIGNMENT;
use rushlight_ir::{Error, Result};

/// The size of most workgroups: the most that WebGPU promises.
pub(crate) const THREADS: usize = 256;

/// The least that WebGPU promises, and that the shaders count on.
const STORAGE_BUFFERS: usize = 8;
const SHARED_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// A power of two that fits one buffer and one binding. Larger tensors take several pages.
    pub page_bytes: usize,
    /// The most storage buffers of a shader.
    pub storage_buffers: usize,
    /// The most workgroup memory of a shader.
    pub shared_bytes: usize,
    /// The most workgroups along one dimension of a dispatch.
    pub groups: usize,
    pub subgroups: bool,
    /// Whether it runs on the CPU, where shaders compile slowly and division is exact.
    pub is_software: bool,
    /// About twice the threads that it runs at once.
    pub busy_threads: usize,
    /// The most floating-point operations in a submission. A desktop resets a GPU that spends about
    /// two seconds on one.
    pub submission_work: u64,
    /// The most loop rounds of one thread. Mesa's llvmpipe silently leaves a loop beyond this.
    pub loop_rounds: usize,
    /// Whether the device's own conversions of f16 are exact.
    pub converts_f16: bool,
    pub matrices: Option<Matrices>,
}

/// Square matrices of f16 that a subgroup multiplies as one, with sums in f32.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrices {
    /// 8 or 16, which are all that WGSL can name.
    pub size: usize,
    /// The most threads that a subgroup may have.
    pub most_lanes: usize,
}

impl Matrices {
    pub const FEATURES: wgpu::Features = wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(wgpu::Features::SHADER_F16)
        .union(wgpu::Features::SUBGROUP);

    /// Those that `adapter` claims to have.
    pub fn of(adapter: &wgpu::Adapter) -> Option<Matrices> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let suits = |it: &wgpu::CooperativeMatrixProperties| {
            (it.ab_type, it.cr_type, it.saturating_accumulation) == (F16, F32, false)
                && [it.n_size, it.k_size] == [it.m_size; 2]
        };
        let offered = adapter.cooperative_matrix_properties();
        let size = offered.into_iter().filter(suits).map(|it| it.m_size as usize).max()?;
        let info = adapter.get_info();
        // On Metal, wgpu names a range for all GPUs. Apple's own have 32 lanes.
        let is_apples = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple");
        let most_lanes = if is_apples { 32 } else { info.subgroup_max_size as usize };
        let suits = adapter.features().contains(Matrices::FEATURES) && 4 * most_lanes <= THREADS;
        suits.then_some(Matrices { size, most_lanes })
    }
}

impl Capabilities {
    /// `kind` is that of a [`rushlight_ir::backend::DeviceInfo`]. What speeds f16 up is left to
    /// [`crate::trials`].
    pub fn of(device: &wgpu::Device, kind: &str) -> Result<Capabilities> {
        let (limits, adapter) = (device.limits(), device.adapter_info());
        let page = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 30);
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        // On Metal, the uniform buffer of a shader's arguments takes the place of a storage buffer.
        let beside_arguments =
            limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(1);
        let storage_buffers =
            limits.max_storage_buffers_per_shader_stage.min(beside_arguments) as usize;
        let shared_bytes = limits.max_compute_workgroup_storage_size as usize;
        let groups = limits.max_compute_workgroups_per_dimension as usize;
        for (what, has, needs) in [
            ("threads in a workgroup", threads as usize, THREADS),
            ("storage buffers in a shader", storage_buffers, STORAGE_BUFFERS),
            ("bytes of workgroup memory", shared_bytes, SHARED_BYTES),
            ("bytes in a storage buffer", page as usize, BUFFER_ALIGNMENT),
            ("workgroups in a dispatch", groups, 1),
        ] {
            if has < needs {
                let name = &adapter.name;
                let message = format!("{name} allows {has} {what}, and Rushlight needs {needs}");
                return Err(Error::Unavailable(message));
            }
        }
        let (is_discrete, is_software) = (kind == "discrete", kind == "software");
        Ok(Capabilities {
            page_bytes: 1 << page.ilog2(),
            storage_buffers,
            shared_bytes,
            groups,
            // A browser would want an `enable` line, which naga rejects.
            subgroups: device.features().contains(wgpu::Features::SUBGROUP)
                && adapter.backend != wgpu::Backend::BrowserWebGpu,
            is_software,
            busy_threads: if is_discrete {
                1 << 17
            } else if is_software {
                1 << 10
            } else {
                1 << 14
            },
            submission_work: if is_discrete { 1 << 38 } else { 1 << 35 },
            loop_rounds: if adapter.name.contains("llvmpipe") { 65_535 } else { usize::MAX },
            converts_f16: false,
            matrices: None,
        })
    }

    pub fn limits(&self) -> Limits {
        Limits {
            // One buffer is kept for index faults.
            kernel_operands: (self.storage_buffers - 1).min(24),
            // Row reductions and column sums never share a kernel.
            two_way_columns: 0,
            column_blocks: 64,
            pitch_alignment: 64,
            attention_alignment: 1,
        }
    }
}
