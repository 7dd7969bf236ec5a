//! Moves a tile between a register and an operand's memory.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::walk::Walk;
use crate::memory::Address;

/// Below this length, a loop is faster than a call that copies.
const SHORT_RUN: usize = 8;

/// The elements of an operand that a tile covers.
pub struct Elements<'a> {
    pub address: Address,
    pub walk: &'a Walk,
    pub indices: Range<usize>,
}

/// # Safety
/// The elements exist, and no other thread writes them.
pub unsafe fn fetch<T: Pod>(from: Elements<'_>, to: &mut [u8]) {
    let (to, stride) = (cast_slice_mut::<u8, T>(to), from.walk.stride());
    from.walk.runs(&from.indices, |part, position| {
        let (run, first) = (&mut to[part], from.address.0.cast::<T>().wrapping_add(position));
        // SAFETY: the caller's promise.
        unsafe {
            match stride {
                0 => run.fill(*first),
                1 if run.len() >= SHORT_RUN => {
                    first.copy_to_nonoverlapping(run.as_mut_ptr(), run.len())
                }
                _ => run.iter_mut().enumerate().for_each(|(i, to)| *to = *first.add(i * stride)),
            }
        }
    });
}

/// Like [`fetch`], from `steps[i] * step_stride` further on. A single step holds for all elements.
///
/// # Safety
/// The elements there exist, and no other thread writes them.
pub unsafe fn gather<T: Pod>(from: Elements<'_>, steps: &[i64], step_stride: usize, to: &mut [u8]) {
    if let &[step] = steps {
        let address = from.address.plus(step as usize * step_stride * size_of::<T>());
        // SAFETY: the caller's promise.
        return unsafe { fetch::<T>(Elements { address, ..from }, to) };
    }
    let (to, stride) = (cast_slice_mut::<u8, T>(to), from.walk.stride());
    from.walk.runs(&from.indices, |part, position| {
        for (i, (to, &step)) in to[part.clone()].iter_mut().zip(&steps[part]).enumerate() {
            let position = position + i * stride + step as usize * step_stride;
            // SAFETY: the caller's promise.
            *to = unsafe { *from.address.0.cast::<T>().add(position) };
        }
    });
}

/// # Safety
/// The elements exist, and nothing else uses them meanwhile.
pub unsafe fn store<T: Pod>(from: &[u8], to: Elements<'_>) {
    let (from, stride) = (cast_slice::<u8, T>(from), to.walk.stride());
    to.walk.runs(&to.indices, |part, position| {
        let (run, first) = (&from[part], to.address.0.cast::<T>().wrapping_add(position));
        // SAFETY: the caller's promise.
        unsafe {
            match stride {
                1 if run.len() >= SHORT_RUN => {
                    first.copy_from_nonoverlapping(run.as_ptr(), run.len())
                }
                _ => run.iter().enumerate().for_each(|(i, &from)| *first.add(i * stride) = from),
            }
        }
    });
}
