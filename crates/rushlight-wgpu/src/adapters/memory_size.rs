//! The size of an adapter's memory, which wgpu itself does not tell.

use super::identity::Kind;

/// All that the adapter can use, where its API says: Vulkan and DX12 do.
pub fn of(adapter: &wgpu::Adapter) -> Option<usize> {
    let kind = Kind::of(&adapter.get_info());
    // A software driver's figure is made up.
    if kind == Kind::Software {
        return None;
    }
    let heaps = vulkan_heaps(adapter).or_else(|| dx12_heaps(adapter))?;
    usable_bytes(kind, &heaps)
}

#[cfg_attr(any(target_family = "wasm", target_vendor = "apple"), allow(dead_code))]
struct Heap {
    bytes: u64,
    is_on_device: bool,
}

/// An integrated GPU may have a small heap of its own, and goes on in the host's memory.
fn usable_bytes(kind: Kind, heaps: &[Heap]) -> Option<usize> {
    let bytes = match kind {
        Kind::Discrete => heaps.iter().filter(|it| it.is_on_device).map(|it| it.bytes).max()?,
        _ => heaps.iter().map(|heap| heap.bytes).sum(),
    };
    usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}

#[cfg(any(windows, target_os = "linux", target_os = "android"))]
fn vulkan_heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: this only reads the properties of a live adapter, with the instance that it is from.
    let properties = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = properties.memory_heaps_as_slice().iter();
    Some(Vec::from_iter(heaps.map(|heap| Heap {
        bytes: heap.size,
        is_on_device: heap.flags.as_raw() & DEVICE_LOCAL != 0,
    })))
}

#[cfg(not(any(windows, target_os = "linux", target_os = "android")))]
fn vulkan_heaps(_: &wgpu::Adapter) -> Option<Vec<Heap>> {
    None
}

#[cfg(windows)]
fn dx12_heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
    // SAFETY: this only reads the description of a live adapter.
    let description =
        unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>()?.raw_adapter().GetDesc1() }.ok()?;
    Some(vec![
        Heap { bytes: description.DedicatedVideoMemory as u64, is_on_device: true },
        Heap { bytes: description.SharedSystemMemory as u64, is_on_device: false },
    ])
}

#[cfg(not(windows))]
fn dx12_heaps(_: &wgpu::Adapter) -> Option<Vec<Heap>> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_discrete_gpu_has_its_largest_own_heap_and_an_integrated_one_all_heaps() {
        let heaps = [(256, true), (8000, true), (16000, false)]
            .map(|(bytes, is_on_device)| Heap { bytes, is_on_device });
        assert_eq!(usable_bytes(Kind::Discrete, &heaps), Some(8000));
        assert_eq!(usable_bytes(Kind::Integrated, &heaps), Some(24256));
        assert_eq!(usable_bytes(Kind::Integrated, &[]), None);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn vulkan_tells_an_adapters_heaps() {
        use std::task::{Context, Poll, Waker};

        let find = std::pin::pin!(crate::adapters::find(Some(wgpu::Backend::Vulkan), 0));
        let Poll::Ready(Ok(found)) = find.poll(&mut Context::from_waker(Waker::noop())) else {
            return eprintln!("skipped for lack of a Vulkan adapter");
        };
        let heaps = vulkan_heaps(&found.adapter).unwrap();
        assert!(usable_bytes(Kind::Discrete, &heaps) >= Some(128 << 20));
    }
}
