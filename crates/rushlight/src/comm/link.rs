//! What a job does on the worker: it takes tensors and bytes through the transport.

use std::marker::PhantomData;
use std::sync::Arc;

use super::ledger::{InFlight, Shared};
use super::{Buffers, DeviceBuffers, Operation, Pattern};
use crate::{DType, Result, Tensor};

/// Few enough that a launch never waits for room in the driver's queue.
const MOST_IN_FLIGHT: usize = 128;

pub(super) struct Link<'a> {
    pub shared: &'a Shared,
    pub ticket: u64,
    pub name: Arc<str>,
}

impl Link<'_> {
    /// Runs `operation`, and returns an output of `shape` if there is one.
    pub fn on_tensor(
        &self,
        operation: Operation,
        input: Option<&Tensor>,
        shape: Option<&[usize]>,
    ) -> Result<Option<Tensor>> {
        let (dtype, device) = (operation.dtype, self.shared.stream.device());
        if self.shared.transport.uses_device_memory() {
            let output = shape.map(|shape| Tensor::zeros(shape, dtype, device));
            self.queue(operation, input, output.as_ref())?;
            return Ok(output);
        }
        let input = input.map(Tensor::shared_bytes).transpose()?.unwrap_or_default();
        let room = shape.map_or(0, |shape| shape.iter().product::<usize>() * dtype.size());
        let output = self.on_bytes(operation, &input, room)?;
        Ok(shape.map(|shape| Tensor::from_bytes(output, shape, dtype, device)))
    }

    /// Runs `operation` to its end, and returns its `room` bytes of output.
    pub fn on_bytes(&self, operation: Operation, input: &[u8], room: usize) -> Result<Vec<u8>> {
        let Shared { transport, stream, .. } = self.shared;
        if transport.uses_device_memory() {
            let device = stream.device();
            let input = Tensor::from_bytes(input.to_vec(), [input.len()], DType::U8, device);
            let output = (room > 0).then(|| Tensor::zeros([room], DType::U8, device));
            self.queue(operation, Some(&input), output.as_ref())?;
            self.drain()?;
            return output.map_or(Ok(Vec::new()), |output| output.to_bytes());
        }
        self.begin(operation)?;
        let is_reduction =
            matches!(operation.pattern, Pattern::AllReduce(_) | Pattern::ReduceScatter(_));
        if is_reduction && operation.dtype.size() == 2 {
            let wide = Operation { dtype: DType::F32, ..operation };
            let output = self.on_bytes(wide, &widened(input, operation.dtype), 2 * room)?;
            return Ok(narrowed(&output, operation.dtype));
        }
        let mut output = vec![0; room];
        transport.run(operation, Buffers::Host { input, output: &mut output })?;
        self.shared.ledger().note_end();
        Ok(output)
    }

    /// Queues `operation` on the stream. It overwrites an output that has memory already.
    pub fn queue(
        &self,
        operation: Operation,
        input: Option<&Tensor>,
        output: Option<&Tensor>,
    ) -> Result<()> {
        let Shared { transport, stream, .. } = self.shared;
        self.await_room(operation)?;
        let label = (self.name.trim_start_matches("the "), operation.bytes());
        let (run, end) = stream.submit(|engine| {
            engine.exchange(label, input, output, |stream, addresses| {
                let buffers = DeviceBuffers { operation, stream, addresses, call: PhantomData };
                transport.run(operation, Buffers::Device(buffers))
            })
        })?;
        let mut ledger = self.shared.ledger();
        ledger.note_progress();
        ledger.in_flight.push_back(InFlight {
            ticket: self.ticket,
            name: self.name.clone(),
            peer: operation.peer(),
            run,
            end,
            has_output: output.is_some(),
            is_handed_on: false,
        });
        Ok(())
    }

    /// Waits until the stream may take `operation`.
    pub fn await_room(&self, operation: Operation) -> Result<()> {
        self.shared.retire();
        drop(self.shared.wait_until(|ledger| ledger.in_flight.len() < MOST_IN_FLIGHT)?);
        self.begin(operation)
    }

    /// Waits until the device has ended all that was queued.
    pub fn drain(&self) -> Result<()> {
        self.shared.wait_until(|ledger| ledger.in_flight.is_empty()).map(drop)
    }

    fn begin(&self, operation: Operation) -> Result<()> {
        let mut ledger = self.shared.ledger();
        ledger.working = Some((self.name.clone(), operation.peer()));
        ledger.usable()
    }
}

fn widened(bytes: &[u8], from: DType) -> Vec<u8> {
    let widen = |&element: &[u8; 2]| match from {
        DType::BF16 => half::bf16::from_le_bytes(element).to_f32(),
        _ => half::f16::from_le_bytes(element).to_f32(),
    };
    bytes.as_chunks().0.iter().map(widen).flat_map(f32::to_le_bytes).collect()
}

fn narrowed(bytes: &[u8], to: DType) -> Vec<u8> {
    let narrow = |value: f32| match to {
        DType::BF16 => half::bf16::from_f32(value).to_le_bytes(),
        _ => half::f16::from_f32(value).to_le_bytes(),
    };
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).flat_map(narrow).collect()
}
