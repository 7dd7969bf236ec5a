//! What all programs on one device share.

use std::sync::Arc;

use crate::capabilities::Capabilities;
use crate::memory::Memory;
use crate::pipelines::Pipelines;
use crate::timestamps::Timestamps;

pub(crate) struct Shared {
    /// Without what speeds f16 up, which must pass its trials first.
    pub capabilities: Capabilities,
    pub memory: Arc<Memory>,
    pub pipelines: Arc<Pipelines>,
    pub timestamps: Option<Arc<Timestamps>>,
    /// The record of `fault.wgsl`.
    pub fault: wgpu::Buffer,
}
