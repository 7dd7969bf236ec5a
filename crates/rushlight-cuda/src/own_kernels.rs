//! Launching our own kernels for library ops. `kernels/` writes their source, and calls no driver.
//! Attention's launches are in `attention/`, beside cuDNN's.

use std::ffi::c_void;
use std::sync::Arc;

use rushlight_ir::Result;
use rushlight_ir::custom::CustomKernel;
use rushlight_ir::library::{Call, DeltaSteps, IndexAdd, PagedAttention, PutRows, Role, Sort};

use crate::driver::Address;
use crate::kernels::attention::paged;
use crate::kernels::delta::{self, Chunked};
use crate::kernels::grouped::Grouped;
use crate::kernels::{self, Gpu, Source};
use crate::modules::Function;
use crate::run::Run;
use crate::tensor_map::{LINE, tensor_map};

/// Kernels of our own for one library op.
pub(crate) trait OwnKernels: Send {
    fn sources(&self, call: &Call, gpu: &Gpu) -> Vec<Source>;

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        0
    }

    /// # Safety
    /// `functions` must be those of [`OwnKernels::sources`] for `call`, whose memory and workspace
    /// must be allocated until they have run.
    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()>;
}

/// # Safety
/// `arguments` must be the parameters of each function, with memory that outlasts its launch.
unsafe fn launch_each(functions: &[Function], arguments: &[Address], run: &Run<'_>) -> Result<()> {
    // SAFETY: the caller vouches for the arguments and their memory.
    functions.iter().try_for_each(|one| unsafe { one.launch(arguments, run.stream) })
}

impl OwnKernels for IndexAdd {
    fn sources(&self, call: &Call, _: &Gpu) -> Vec<Source> {
        kernels::index_add(self, call)
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        kernels::index_add_workspace(self)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let [target, indices, values] =
            [Role::Target, Role::Indices, Role::Values].map(|role| run.address(call, role));
        // SAFETY: these are the kernels' parameters, and the caller vouches for the memory.
        unsafe { launch_each(functions, &[target, indices, values, run.workspace], run) }
    }
}

impl OwnKernels for PutRows {
    fn sources(&self, call: &Call, _: &Gpu) -> Vec<Source> {
        vec![kernels::put_rows(self, call)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let mut arguments = Vec::from_iter(call.places().map(run.resolve));
        arguments.extend([self.rows as u64, self.count as u64, run.fault]);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { launch_each(functions, &arguments, run) }
    }
}

impl OwnKernels for PagedAttention {
    fn sources(&self, _: &Call, gpu: &Gpu) -> Vec<Source> {
        paged::paged(self, gpu)
    }

    fn workspace_bytes(&self, gpu: &Gpu) -> usize {
        paged::paged_workspace(self, gpu)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        use Role::*;
        let roles = [Queries, Cache, Pages, Lengths, Window, Scale, Cap, Sinks, Output];
        let mut fields = Vec::from(roles.map(|role| run.address_or_zero(call, role)));
        fields.extend([run.workspace, run.fault, self.pages as u64, self.width as u64]);
        // SAFETY: these are the kernels' arguments, and the caller vouches for the memory.
        functions.iter().try_for_each(|one| unsafe { one.launch_on_struct(&fields, run.stream) })
    }
}

impl OwnKernels for Sort {
    fn sources(&self, _: &Call, _: &Gpu) -> Vec<Source> {
        kernels::sort(self)
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        kernels::sort_workspace(self)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let [keys, positions] = [Role::Keys, Role::Indices].map(|role| run.address(call, role));
        // SAFETY: these are the kernels' parameters, and the caller vouches for the memory.
        unsafe { launch_each(functions, &[keys, positions, run.workspace], run) }
    }
}

impl OwnKernels for Arc<CustomKernel> {
    fn sources(&self, _: &Call, _: &Gpu) -> Vec<Source> {
        vec![kernels::custom(self)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let arrays = Vec::from_iter(call.places().map(run.resolve));
        // SAFETY: the kernel takes its arrays in this order, and the caller vouches for the memory.
        unsafe { launch_each(functions, &arrays, run) }
    }
}

impl OwnKernels for Grouped {
    fn sources(&self, _: &Call, gpu: &Gpu) -> Vec<Source> {
        vec![self.source(gpu)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        use Role::*;
        let roles = [
            Ends,
            Input,
            Weight,
            FurtherInput,
            FurtherWeight,
            Output,
            Meanings,
            Scale,
            ScaleCodes,
            ScaleMeanings,
        ];
        let fields = roles.map(|role| run.address_or_zero(call, role));
        if !self.takes_maps() {
            // SAFETY: these are the kernel's arguments, and the caller vouches for the memory.
            return unsafe { functions[0].launch_on_struct(&fields, run.stream) };
        }
        let op = &self.op;
        let maps_of = |input, weight, terms| {
            let [groups, lines, length] = op.weight_shape(terms);
            let outer = [(lines, length), (groups, lines * length), (1, groups * lines * length)];
            Result::Ok([
                tensor_map(run.address(call, input), terms, &[(op.rows, terms)], self.tile()[0])?,
                tensor_map(run.address(call, weight), length, &outer, LINE)?,
            ])
        };
        let first = maps_of(Input, Weight, op.inputs)?;
        let maps = match op.further_inputs {
            0 => [first, first],
            terms => [first, maps_of(FurtherInput, FurtherWeight, terms)?],
        };
        let arguments = [maps.as_ptr().cast::<c_void>(), fields.as_ptr().cast()];
        // SAFETY: these are the kernel's two parameters, and the caller vouches for the memory.
        unsafe { functions[0].launch_with(arguments.into_iter(), run.stream) }
    }
}

impl OwnKernels for Chunked {
    fn sources(&self, _: &Call, gpu: &Gpu) -> Vec<Source> {
        self.kernels(gpu)
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        self.workspace_parts().iter().sum()
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        use Role::*;
        let roles = [
            Queries,
            Keys,
            Values,
            Decays,
            Strengths,
            Starts,
            OutputGrad,
            Output,
            QueriesGrad,
            KeysGrad,
            ValuesGrad,
            DecaysGrad,
            StrengthsGrad,
        ];
        let mut fields = Vec::from(roles.map(|role| run.address_or_zero(call, role)));
        let mut next = run.workspace;
        for bytes in self.workspace_parts() {
            fields.push(next);
            next += bytes as u64;
        }
        // SAFETY: these are the kernels' arguments, and the caller vouches for the memory.
        functions.iter().try_for_each(|one| unsafe { one.launch_on_struct(&fields, run.stream) })
    }
}

impl OwnKernels for DeltaSteps {
    fn sources(&self, _: &Call, _: &Gpu) -> Vec<Source> {
        vec![delta::steps(self)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let fields = Vec::from_iter(call.places().map(run.resolve));
        // SAFETY: the kernel takes the operands in their order, and the caller vouches for the memory.
        unsafe { functions[0].launch_on_struct(&fields, run.stream) }
    }
}
