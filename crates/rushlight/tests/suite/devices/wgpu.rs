//! Sharing a wgpu device with an application, and training on each API.

use std::sync::mpsc;

use rushlight::prelude::*;
use rushlight::{ErrorKind, testing, wgpu};

use super::block_on;
use crate::support::{assert_exact, floats, integers};

/// A device and queue as an application would request them, with WebGPU's default limits.
fn own_device() -> Option<(wgpu::Device, wgpu::Queue)> {
    let ours = testing::wgpu("wgpu")?;
    let adapter = ours.wgpu_handles().unwrap().adapter().unwrap();
    Some(block_on(adapter.request_device(&Default::default())).unwrap())
}

/// Sends bytes through the GPU as the application's own work, and waits for them.
fn round_trip(gpu: &wgpu::Device, queue: &wgpu::Queue, bytes: [u8; 4]) -> Vec<u8> {
    let usage = wgpu::BufferUsages::COPY_DST | wgpu::BufferUsages::MAP_READ;
    let descriptor =
        wgpu::BufferDescriptor { label: None, size: 4, usage, mapped_at_creation: false };
    let buffer = gpu.create_buffer(&descriptor);
    queue.write_buffer(&buffer, 0, &bytes);
    queue.submit([]);
    let (sender, mapped) = mpsc::channel();
    buffer.map_async(wgpu::MapMode::Read, .., move |result| sender.send(result).unwrap());
    gpu.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    mapped.recv().unwrap().unwrap();
    buffer.get_mapped_range(..).unwrap().to_vec()
}

fn assert_takes_turns(device: &Device, gpu: &wgpu::Device, queue: &wgpu::Queue) {
    let doubled = device.step(|| floats(&[1., 2.], [2], device) * 2.0).unwrap();
    let pending = doubled.read().unwrap();
    assert_eq!(round_trip(gpu, queue, [1, 2, 3, 4]), [1, 2, 3, 4]);
    assert_eq!(pending.to_vec::<f32>().unwrap(), [2., 4.]);
    assert_exact(&(doubled + 1.0), &[3., 5.]);
}

#[test]
fn an_application_can_hand_over_its_device_and_outlive_ours() {
    let Some((gpu, queue)) = own_device() else { return };
    let device = Device::from_wgpu(&gpu, &queue).unwrap();
    assert_eq!(device.info().id(), format!("{}:shared", device.info().api()));
    assert_eq!(device.info().name(), gpu.adapter_info().name);
    assert_eq!(device.wgpu_handles().unwrap().device(), &gpu);
    assert_takes_turns(&device, &gpu, &queue);
    drop(device);
    assert_eq!(round_trip(&gpu, &queue, [5; 4]), [5; 4]);
}

#[test]
fn an_application_can_borrow_our_device() {
    assert!(Device::cpu().unwrap().wgpu_handles().is_none());
    let Some(_) = testing::wgpu("wgpu") else { return };
    let device = Device::open("wgpu").unwrap();
    let handles = device.wgpu_handles().unwrap();
    assert_eq!(handles.adapter().unwrap().get_info().name, device.info().name());
    assert_takes_turns(&device, handles.device(), handles.queue());
}

#[test]
fn the_loss_of_a_shared_device_reaches_both_sides() {
    let Some((gpu, queue)) = own_device() else { return };
    let (sender, told) = mpsc::channel();
    gpu.set_device_lost_callback(move |reason, _| sender.send(reason).unwrap());
    let device = Device::from_wgpu(&gpu, &queue).unwrap();
    let kept = device.step(|| floats(&[1., 2.], [2], &device) * 2.0).unwrap();
    assert!(device.is_usable());

    gpu.destroy();
    let read = kept.read().and_then(|read| block_on(read.ready())?.to_vec::<f32>());
    let error = read.unwrap_err();
    assert!(error.kind() == ErrorKind::Device && error.to_string().contains("lost"), "{error}");
    assert!(!device.is_usable());
    assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::Device);
    gpu.poll(wgpu::PollType::wait_indefinitely()).ok();
    assert_eq!(told.try_recv(), Ok(wgpu::DeviceLostReason::Destroyed));
}

#[test]
fn an_api_that_the_platform_lacks_is_named() {
    let (id, name) = if cfg!(windows) { ("metal", "Metal") } else { ("dx12", "DX12") };
    let error = Device::open(id).unwrap_err().to_string();
    assert!(error.starts_with(&format!("{name} is not available on ")), "{error}");
}

/// The losses of a small network that learns exclusive or.
fn losses(device: &Device) -> rushlight::Result<Vec<f32>> {
    let layers = vec![Linear::new(2, 16, device)?, Linear::new(16, 2, device)?];
    let mut optimizer = AdamW::new(&layers)?.lr(0.05);
    let inputs = floats(&[-1., -1., -1., 1., 1., -1., 1., 1.], [4, 2], device);
    let labels = integers(&[0, 1, 1, 0], [4], device);
    let mut step = || {
        let hidden = layers[0].forward(&inputs).gelu();
        let loss = layers[1].forward(&hidden).cross_entropy(&labels);
        optimizer.step(loss.backward());
        loss
    };
    (0..20).map(|_| device.step(&mut step)?.item()).collect()
}

#[test]
fn a_small_model_trains_on_each_api_as_on_the_oracle() {
    let expected = losses(&testing::oracle()).unwrap();
    assert!(expected[19] < expected[0] / 10.0, "{expected:?}");
    for device in ["wgpu", "wgpu-default", "gl"].into_iter().filter_map(testing::wgpu) {
        let losses = losses(&device).unwrap();
        let is_close = losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3);
        assert!(is_close, "{device}: {losses:?} against {expected:?}");
    }
}
