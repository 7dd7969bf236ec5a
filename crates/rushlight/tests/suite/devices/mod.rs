//! What every `Device` offers, whatever its back end.

#[cfg(feature = "wgpu")]
mod wgpu;
#[cfg(feature = "wgpu")]
mod wgpu_limits;
#[cfg(feature = "wgpu")]
mod wgpu_memory;

use std::collections::HashSet;

use rushlight::prelude::*;
use rushlight::{ErrorKind, testing};

use crate::support::{floats, integers, on_every_device};

/// Also checks that the future suits an executor with several threads.
fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    pollster::block_on(future)
}

#[test]
fn a_listed_id_opens_the_device_that_was_listed() {
    let (listed, _) = block_on(Device::list_async());
    let ids: HashSet<_> = listed.iter().map(|info| info.id()).collect();
    assert_eq!(ids.len(), listed.len());
    assert!(ids.contains("cpu"));
    for info in &listed {
        assert_eq!(info.compute_capability().is_some(), info.backend() == "cuda");
        let may_not_tell = ["gl", "metal"].contains(&info.api())
            && !["integrated", "software"].contains(&info.kind());
        assert!(info.memory_bytes() > Some(0) || may_not_tell, "{info:?}");
        assert!(info.id().starts_with(info.api()) && !info.name().is_empty());
        match block_on(Device::open_async(info.id())) {
            Ok(device) => {
                assert_eq!((device.info().id(), device.info().name()), (info.id(), info.name()));
            }
            // A card is listed even if its libraries are missing.
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}"),
        }
    }
}

#[test]
fn a_malformed_id_is_told_from_a_missing_device() {
    for id in ["", "gpu", "CPU", "cpu:0", "auto:1", "wgpu:", "wgpu:-1", "vulkan:0:1", "noop"] {
        let error = Device::open(id).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{id}");
        assert!(error.to_string().contains(&format!("{id:?}")), "{error}");
    }
    for id in ["cuda:99", "wgpu:99", "vulkan:99", "metal:99", "dx12:99", "gl:99", "webgpu"] {
        assert_eq!(Device::open(id).unwrap_err().kind(), ErrorKind::Unavailable, "{id}");
    }
}

#[test]
fn the_best_device_is_no_software_adapter() {
    let kind = Device::best().unwrap().info().kind().to_owned();
    assert!(["discrete", "integrated", "cpu"].contains(&kind.as_str()), "{kind}");
}

#[test]
#[allow(clippy::mutable_key_type, reason = "a device hashes by its address")]
fn a_device_equals_its_clones_and_no_other() {
    let devices: Vec<_> = testing::devices().into_iter().chain(testing::devices()).collect();
    let distinct: HashSet<Device> = devices.iter().chain(&devices).cloned().collect();
    assert_eq!(distinct.len(), devices.len());
}

#[test]
fn memory_figures_follow_a_tensor() {
    on_every_device(|device| {
        let before = device.stats().live_bytes();
        let tensor = device.step(|| Tensor::rand([1 << 16], device)).unwrap();
        device.synchronize().unwrap();
        let holding = device.stats().live_bytes();
        drop(tensor);
        let after = device.stats();
        assert!(holding >= before + (4 << 16) && after.live_bytes() <= holding - (4 << 16));
        assert!(after.peak_bytes() >= holding);
    });
}

#[test]
fn free_memory_is_known_on_the_cpu_and_cuda_alone() {
    for device in testing::devices() {
        let (free, total) = (device.free_bytes(), device.info().memory_bytes());
        match device.info().backend() {
            "wgpu" => assert_eq!(free, None),
            "cpu" | "cuda" => {
                assert!(Some(0) < free && free <= total, "{free:?} of {total:?} on {device}");
            }
            _ => {}
        }
    }
}

#[test]
fn an_async_read_gives_the_values_or_the_fault() {
    on_every_device(|device| {
        let table = floats(&[1., 2., 3.], [3], device);
        let read = block_on((&table * 2.0).read().unwrap().ready()).unwrap();
        assert!(read.is_ready());
        assert_eq!(read.to_vec::<f32>().unwrap(), [2., 4., 6.]);

        let beyond = table.index_select(0, &integers(&[3], [1], device));
        let read = block_on(beyond.read().unwrap().ready()).and_then(|read| read.item::<f32>());
        assert_eq!(read.unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        block_on(device.synchronize_async()).unwrap();
        assert!(device.is_usable());
    });
}
