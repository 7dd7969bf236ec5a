//! The kernels of a decoding step. The shared suite has their values.

use rushlight_ir::DType::{BF16, F16, F32};
use rushlight_ir::library::{
    Call, Library, Location, PackedProduct, PagedAttention, PutRows, Role,
};

use super::*;
use crate::kernels::{Gpu, Source};
use crate::launch::{FIRST_TO_CHAIN, sources_of};
use crate::nvrtc::Nvrtc;
use crate::offline::{H100, Offline};
use crate::threads::parallel_map;

/// A product, an attention, and rows that are put into the input `target`. The weight is the input 1.
fn sources(dtype: DType, target: usize, gpu: Gpu, driver: (u32, u32)) -> Vec<Source> {
    let product = PackedProduct {
        rows: 3,
        inputs: 128,
        outputs: 40,
        dtype,
        weight_dtype: BF16,
        group: Some(256),
    };
    let attention = PagedAttention {
        rows: 3,
        heads: 4,
        kv_heads: 2,
        head_size: 64,
        pages: 9,
        page_size: 16,
        width: 128,
        dtype,
        capped: true,
        has_sinks: true,
    };
    let put = PutRows { rows: 9, width: 8, count: 3, dtype };
    let region = |role| match role {
        Role::Weight => Region::Input(1),
        Role::Target => Region::Input(target),
        Role::Output => Region::Arena(0),
        _ => Region::Input(0),
    };
    let steps = [
        Library::PackedProduct(product),
        Library::PagedAttention(attention),
        Library::PutRows(put),
    ]
    .map(|op| step(Call::new(op, |it| Location::Dense(start_of(region(it.role)))).into()));
    sources_of(&Plan { steps: steps.into(), ..Plan::default() }, &Offline(gpu), driver)
        .unwrap()
        .concat()
}

#[test]
fn they_compile_for_old_and_new_gpus() {
    let Some(nvrtc) = or_skip("nvrtc", Nvrtc::newest()) else { return };
    let oldest = if nvrtc.version.0 == 12 { (6, 0) } else { (7, 5) };
    let newest = if nvrtc.version >= (12, 8) { (12, 0) } else { (9, 0) };
    for compute_capability in [oldest, newest] {
        let gpu = Gpu { compute_capability, ..H100 };
        let sources = [F32, BF16, F16].map(|dtype| sources(dtype, 2, gpu, FIRST_TO_CHAIN)).concat();
        parallel_map(&sources, |source| {
            nvrtc
                .compile(&source.code, compute_capability)
                .unwrap_or_else(|error| panic!("{}: {error}", source.name))
        });
    }
}

#[test]
fn they_are_chained_where_that_can_be_and_read_early_only_what_nothing_writes() {
    let ada = Gpu { compute_capability: (8, 9), ..H100 };
    for (gpu, driver, is_chained) in
        [(H100, (13, 0), true), (H100, (12, 2), false), (ada, (13, 0), false)]
    {
        // The attention has a second kernel, which joins its parts.
        let chained = Vec::from_iter(sources(BF16, 2, gpu, driver).iter().map(Source::is_chained));
        assert_eq!(chained, [is_chained; 4], "{gpu:?} under CUDA {driver:?}");
    }
    let reads_early =
        |target| sources(BF16, target, H100, (13, 0))[0].code.contains("IS_SETTLED = 1");
    assert_eq!([2, 1].map(reads_early), [true, false]);
}
