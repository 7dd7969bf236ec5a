//! How Hopper's copy engine cuts tiles from a tensor of 16-bit floats, whose bits it only moves.

use cudarc::driver::sys::{
    CUtensorMap, CUtensorMapDataType::*, CUtensorMapFloatOOBfill::*, CUtensorMapInterleave::*,
    CUtensorMapL2promotion::*, CUtensorMapSwizzle::*,
};
use rushlight_ir::{DType, Result};

use crate::driver::{Address, call};

/// The elements in a line of shared memory.
pub(crate) const LINE: usize = 64;

/// A tile is `lines` lines, which lie along the first of the `outer` axes. Each of those has a size
/// and a stride in elements, and `length` elements are consecutive.
pub(crate) fn tensor_map(
    address: Address,
    length: usize,
    outer: &[(usize, usize)],
    lines: usize,
) -> Result<CUtensorMap> {
    let sizes = [length].into_iter().chain(outer.iter().map(|&(size, _)| size));
    let sizes: Vec<u64> = sizes.map(|size| size as u64).collect();
    let strides: Vec<u64> =
        outer.iter().map(|&(_, stride)| (stride * DType::BF16.size()) as u64).collect();
    let (mut tile, steps) = (vec![1; sizes.len()], vec![1; sizes.len()]);
    tile[..2].copy_from_slice(&[LINE as u32, lines as u32]);
    // SAFETY: all zeros are a valid map to overwrite, and each list has the length for this rank.
    unsafe {
        let mut map: CUtensorMap = std::mem::zeroed();
        call!(cuTensorMapEncodeTiled(
            &mut map,
            CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            sizes.len() as u32,
            std::ptr::without_provenance_mut(address as usize),
            sizes.as_ptr(),
            strides.as_ptr(),
            tile.as_ptr(),
            steps.as_ptr(),
            CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
        Ok(map)
    }
}
