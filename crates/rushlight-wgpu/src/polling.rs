//! Lets a device make progress. A browser does that by itself, and no thread there may wait.

/// Whether waiting is possible on this platform.
pub(crate) const CAN_WAIT: bool = !cfg!(target_family = "wasm");

/// Runs the callbacks of finished work, and goes on doing so until `is_done` or the device is lost.
///
/// It polls through wgpu's core, since `wgpu::Device::poll` panics on a lost device.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn wait_until(device: &wgpu::Device, is_done: impl Fn() -> bool) {
    use wgpu::wgc::device::WaitIdleError;
    use wgpu::wgt::PollType;

    let Some(core) = device.as_core() else { return };
    let mut result = core.poll(PollType::Poll);
    // The core can only be asked to wait for the latest submission, so it waits in short spells.
    let timeout = Some(std::time::Duration::from_millis(5));
    while !is_done() && core.is_valid() && matches!(result, Ok(_) | Err(WaitIdleError::Timeout)) {
        result = core.poll(PollType::Wait { submission_index: None, timeout });
    }
}

#[cfg(target_family = "wasm")]
pub(crate) fn wait_until(_: &wgpu::Device, _: impl Fn() -> bool) {}

#[cfg(not(target_family = "wasm"))]
pub(crate) fn is_lost(device: &wgpu::Device) -> bool {
    device.as_core().is_some_and(|core| !core.is_valid())
}

/// In a browser, the loss shows when a download fails.
#[cfg(target_family = "wasm")]
pub(crate) fn is_lost(_: &wgpu::Device) -> bool {
    false
}
