//! Compiled shaders, shared by all back ends on one wgpu device.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use lru::LruCache;
use rushlight_ir::{Error, Result};

use crate::queue::{Queue, lock};
use crate::shaders::{self, Dispatch};

/// A program keeps its own pipelines, whatever leaves the cache.
const CACHED_PIPELINES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub(crate) struct Pipelines {
    device: wgpu::Device,
    by_source: Mutex<LruCache<String, Pipeline>>,
}

impl Pipelines {
    pub fn of(device: &wgpu::Device) -> Arc<Pipelines> {
        static IN_USE: Mutex<Vec<Weak<Pipelines>>> = Mutex::new(Vec::new());
        let mut in_use = lock(&IN_USE);
        in_use.retain(|pipelines| pipelines.strong_count() > 0);
        let known = in_use.iter().filter_map(Weak::upgrade).find(|known| known.device == *device);
        if let Some(known) = known {
            return known;
        }
        let by_source = Mutex::new(LruCache::new(CACHED_PIPELINES));
        let pipelines = Arc::new(Pipelines { device: device.clone(), by_source });
        in_use.push(Arc::downgrade(&pipelines));
        pipelines
    }

    /// The pipeline of each dispatch. Those that are new compile side by side.
    pub fn get(&self, queue: &Queue, dispatches: &[&Dispatch]) -> Result<Vec<Pipeline>> {
        let mut found: HashMap<&str, Option<Pipeline>> = HashMap::new();
        let mut missing = Vec::new();
        for &dispatch in dispatches {
            found.entry(&dispatch.source).or_insert_with(|| {
                let cached = lock(&self.by_source).get(&dispatch.source).cloned();
                if cached.is_none() {
                    missing.push(dispatch);
                }
                cached
            });
        }
        let (next, compiled) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            while let Some(&dispatch) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                let pipeline = compile(queue, dispatch);
                lock(&compiled).push((dispatch, pipeline));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..self.threads().min(missing.len()) {
                // This thread does the work of one that cannot start.
                drop(std::thread::Builder::new().spawn_scoped(scope, work));
            }
            work();
        });
        for (dispatch, pipeline) in lock(&compiled).drain(..) {
            let pipeline = pipeline?;
            lock(&self.by_source).put(dispatch.source.clone(), pipeline.clone());
            found.insert(&dispatch.source, Some(pipeline));
        }
        let pipeline = |dispatch: &&Dispatch| found[dispatch.source.as_str()].clone();
        Ok(dispatches.iter().map(|dispatch| pipeline(dispatch).expect("it compiled")).collect())
    }

    /// OpenGL has one context, and wgpu panics when a thread waits long for it.
    fn threads(&self) -> usize {
        match self.device.adapter_info().backend {
            wgpu::Backend::Gl | wgpu::Backend::BrowserWebGpu => 1,
            _ => std::thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

fn compile(queue: &Queue, dispatch: &Dispatch) -> Result<Pipeline> {
    let (device, source) = (&queue.device, shaders::link(&dispatch.source));
    #[cfg(feature = "testing")]
    crate::translate::check(&source)?;
    let entry = |binding| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: match binding {
                0 => wgpu::BufferBindingType::Uniform,
                _ => wgpu::BufferBindingType::Storage { read_only: false },
            },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let storage = dispatch.bindings.len() as u32 + u32::from(dispatch.checks_indices);
    let entries: Vec<_> = (0..=storage).map(entry).collect();
    let label = Some(dispatch.name.as_str());
    let is_users = dispatch.source.contains(shaders::USERS_CODE);
    let create = || {
        let source = wgpu::ShaderSource::Wgsl(source.into());
        // SAFETY: the generated shaders end their loops, divide by no zero and stay within their
        // operands, all of which are bound. Indices that come from data are checked before use.
        // A user's shader gets all of wgpu's checks.
        let module = unsafe {
            let checks = match is_users {
                true => wgpu::ShaderRuntimeChecks::checked(),
                false => wgpu::ShaderRuntimeChecks::unchecked(),
            };
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            })),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: is_users,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { compute, layout }
    };
    queue.guard_with(create, |error| {
        Error::Unsupported(format!("the shader of {} did not compile: {error}", dispatch.name))
    })
}
