//! Many small tensors to one peer, packed into staging slots that travel while the next is packed.

use std::collections::VecDeque;
use std::ops::Range;

use super::link::Link;
use super::module_state::{describe, load_together, slots_of, value_of};
use super::operations::operation_on;
use super::{Communicator, Handle, Operation, Pattern};
use crate::engine::exchange::Part;
use crate::nn::Stateful;
use crate::{DType, Result, Stream, Tensor};

const SLOTS: usize = 3;
const SLOT_BYTES: usize = 4 << 20;
/// A tensor of more than this share of a slot travels by itself.
const LARGE_SHARE: usize = 4;
/// Copies are fastest from such addresses.
const ALIGNMENT: usize = 16;

type Layout<'a> = (&'a [usize], DType);

/// Moves lists of tensors between two ranks in few, large transfers.
///
/// The sender packs one of three staging slots on a stream of its own while another travels on the
/// communicator's, and the receiver unpacks likewise. A call waits while all slots are in use.
/// A failure on either side fails the communicator.
#[derive(Debug)]
pub struct Pipeline {
    comm: Communicator,
    packing: Stream,
    slot_bytes: usize,
    /// On a device, the slots that no transfer has.
    spare: Vec<Tensor>,
    /// The sends that may be unfinished, oldest first, each with the slot that it has on a device.
    sending: VecDeque<(Handle<()>, Option<Tensor>)>,
}

/// One transfer: a run of the tensors.
struct Parcel {
    tensors: Range<usize>,
    /// Where each lies in the slot. A large tensor has no slot.
    offsets: Vec<usize>,
    bytes: usize,
}

impl Pipeline {
    /// A pipeline with slots of 4 MiB, which are allocated when first used.
    pub fn new(comm: &Communicator) -> Result<Pipeline> {
        let (comm, packing) = (comm.clone(), Stream::new("packing", comm.device())?);
        let (spare, sending) = Default::default();
        Ok(Pipeline { comm, packing, slot_bytes: SLOT_BYTES, spare, sending })
    }

    /// Sets the size of a slot, which must be the same on both sides. A tensor of more than a
    /// quarter of it skips the packing.
    #[must_use]
    pub fn slot_bytes(self, slot_bytes: usize) -> Pipeline {
        Pipeline { slot_bytes, spare: Vec::new(), sending: VecDeque::new(), ..self }
    }

    /// Sends `tensors` to the rank `to`, and returns once the last is on its way.
    ///
    /// # Panics
    /// If a tensor is of another device, or `to` is no peer.
    #[track_caller]
    pub fn send(&mut self, tensors: &[Tensor], to: usize) -> Result<Handle<()>> {
        self.comm.check_peer(to);
        let tensors = self.comm.inputs(&Vec::from_iter(tensors))?;
        let layouts: Vec<Layout> = tensors.iter().map(|it| (it.shape(), it.dtype())).collect();
        self.check_layouts(&layouts, [self.comm.rank(), to])?;
        self.send_parcels(&tensors, to).inspect_err(|error| self.comm.abort(error.clone()))
    }

    /// Waits for the tensors that the rank `from` sends, which have these shapes and types.
    ///
    /// # Panics
    /// If `from` is no peer.
    #[track_caller]
    pub fn receive(&mut self, layouts: &[(&[usize], DType)], from: usize) -> Result<Vec<Tensor>> {
        self.comm.check_peer(from);
        self.check_layouts(layouts, [from, self.comm.rank()])?;
        self.receive_parcels(layouts, from).inspect_err(|error| self.comm.abort(error.clone()))
    }

    /// Sends all that a checkpoint would hold of `part`, as it is now, to the rank `to`.
    #[track_caller]
    pub fn send_state(&mut self, part: &dyn Stateful, to: usize) -> Result<Handle<()>> {
        self.comm.check_peer(to);
        let slots = slots_of(part)?;
        let values: Vec<_> =
            slots.iter().map(|&(_, it)| value_of(it, self.comm.device())).collect();
        let values = self.comm.inputs(&Vec::from_iter(&values))?;
        self.compare(&describe(&slots), [self.comm.rank(), to])?;
        self.send_parcels(&values, to).inspect_err(|error| self.comm.abort(error.clone()))
    }

    /// Loads into `part` the state that the rank `from` sends. Nothing changes until all of it has
    /// arrived, so the device needs room for a second copy. Names, shapes and types must be equal.
    #[track_caller]
    pub fn receive_state(&mut self, part: &dyn Stateful, from: usize) -> Result<()> {
        self.comm.check_peer(from);
        let slots = slots_of(part)?;
        self.compare(&describe(&slots), [from, self.comm.rank()])?;
        let layouts: Vec<_> = slots.iter().map(|(_, slot)| slot.layout()).collect();
        let layouts: Vec<Layout> = layouts.iter().map(|(dtype, it)| (&it[..], *dtype)).collect();
        let values = self.receive_parcels(&layouts, from);
        let values = values.inspect_err(|error| self.comm.abort(error.clone()))?;
        load_together(&slots, &values, self.comm.device())
    }

    fn check_layouts(&self, layouts: &[Layout], route: [usize; 2]) -> Result<()> {
        if !self.comm.shared().is_checked {
            return Ok(());
        }
        let line = |(at, (shape, dtype)): (usize, &Layout)| format!("{at}: {dtype} {shape:?}\n");
        self.compare(&layouts.iter().enumerate().map(line).collect::<String>(), route)
    }

    fn compare(&self, contents: &str, [from, to]: [usize; 2]) -> Result<()> {
        let slots = self.slot_bytes;
        let description = format!("slots of {slots} bytes from rank {from} to {to}\n{contents}");
        let peer = Some(from + to - self.comm.rank());
        self.submit(move |link| link.agree(&description, peer)).map(drop)
    }

    fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Link<'_>) -> Result<T> + Send + 'static,
    ) -> Result<Handle<T>> {
        self.comm.submit("the pipeline's transfer", work)
    }

    fn parcels(&self, sizes: impl Iterator<Item = usize>) -> Vec<Parcel> {
        let mut parcels: Vec<Parcel> = Vec::new();
        for (at, bytes) in sizes.enumerate() {
            let (is_large, room) =
                (bytes > self.slot_bytes / LARGE_SHARE, self.slot_bytes.saturating_sub(bytes));
            let offset = |parcel: &Parcel| parcel.bytes.next_multiple_of(ALIGNMENT);
            match parcels.last_mut() {
                Some(open) if !is_large && !open.offsets.is_empty() && offset(open) <= room => {
                    open.offsets.push(offset(open));
                    (open.tensors.end, open.bytes) = (at + 1, offset(open) + bytes);
                }
                _ => {
                    let offsets = if is_large { Vec::new() } else { vec![0] };
                    parcels.push(Parcel { tensors: at..at + 1, offsets, bytes });
                }
            }
        }
        parcels
    }

    /// A slot on the device, unless the transport takes the host's memory.
    fn take_slot(&mut self) -> Option<Tensor> {
        if !self.comm.shared().transport.uses_device_memory() {
            return None;
        }
        let new = || Tensor::zeros([self.slot_bytes], DType::U8, self.comm.device());
        Some(self.spare.pop().unwrap_or_else(new))
    }

    /// Waits for sends until at most `most` are unfinished.
    fn await_sends(&mut self, most: usize) -> Result<()> {
        while self.sending.len() > most {
            let (sent, slot) = self.sending.pop_front().expect("the queue is not empty");
            sent.wait()?;
            self.spare.extend(slot);
        }
        Ok(())
    }

    fn send_parcels(&mut self, tensors: &[Tensor], to: usize) -> Result<Handle<()>> {
        for parcel in self.parcels(tensors.iter().map(|tensor| tensor.0.bytes())) {
            self.await_sends(SLOTS - 1)?;
            let contents = &tensors[parcel.tensors];
            let (input, slot) = if parcel.offsets.is_empty() {
                (contents[0].clone(), None)
            } else if let Some(slot) = self.take_slot() {
                let part = |(from, &offset)| part_of(from, (from, 0), (&slot, offset));
                let parts: Vec<_> = contents.iter().zip(&parcel.offsets).map(part).collect();
                self.packing.submit(|engine| engine.copy_parts("pack", &parts))?;
                (slot.clone(), Some(slot))
            } else {
                let mut packed = Vec::with_capacity(parcel.bytes);
                for (tensor, &offset) in contents.iter().zip(&parcel.offsets) {
                    packed.resize(offset, 0);
                    packed.extend_from_slice(&tensor.shared_bytes()?);
                }
                (Tensor::from_bytes(packed, [parcel.bytes], DType::U8, self.comm.device()), None)
            };
            let operation = if parcel.offsets.is_empty() {
                operation_on(Pattern::Send(to), &input)
            } else {
                Operation::of_bytes(Pattern::Send(to), parcel.bytes)
            };
            let sent = self.submit(move |it| it.on_tensor(operation, Some(&input), None).map(drop));
            self.sending.push_back((sent?, slot));
        }
        self.submit(|_| Ok(()))
    }

    fn receive_parcels(&mut self, layouts: &[Layout], from: usize) -> Result<Vec<Tensor>> {
        self.await_sends(0)?;
        let size = |(shape, dtype): &Layout| shape.iter().product::<usize>() * dtype.size();
        let (mut tensors, mut arriving) = (Vec::with_capacity(layouts.len()), VecDeque::new());
        let mut parcels = self.parcels(layouts.iter().map(size)).into_iter();
        loop {
            for parcel in parcels.by_ref().take(SLOTS - arriving.len()) {
                arriving.push_back((self.expect(&parcel, layouts, from)?, parcel));
            }
            let Some((arrival, parcel)) = arriving.pop_front() else { break };
            let slot = arrival.queued()?.expect("a receive has an output");
            tensors.extend(self.unpack(slot, &layouts[parcel.tensors], &parcel.offsets)?);
        }
        self.submit(|_| Ok(()))?.wait().map(|()| tensors)
    }

    fn expect(
        &mut self,
        parcel: &Parcel,
        layouts: &[Layout],
        from: usize,
    ) -> Result<Handle<Option<Tensor>>> {
        let (shape, dtype, slot) = if parcel.offsets.is_empty() {
            let (shape, dtype) = layouts[parcel.tensors.start];
            (shape.to_vec(), dtype, None)
        } else {
            (vec![parcel.bytes], DType::U8, self.take_slot())
        };
        let (pattern, count) = (Pattern::Receive(from), shape.iter().product());
        let operation = Operation { pattern, dtype, count };
        self.submit(move |link| match slot {
            Some(slot) => link.queue(operation, None, Some(&slot)).map(|()| Some(slot)),
            None => link.on_tensor(operation, None, Some(&shape)),
        })
    }

    fn unpack(
        &mut self,
        slot: Tensor,
        layouts: &[Layout],
        offsets: &[usize],
    ) -> Result<Vec<Tensor>> {
        let device = self.comm.device();
        if offsets.is_empty() {
            return Ok(vec![slot]);
        }
        if let Some(packed) = slot.host_bytes() {
            let tensor = |(&(shape, dtype), &offset): (&Layout, &usize)| {
                let bytes = shape.iter().product::<usize>() * dtype.size();
                Tensor::from_bytes(packed[offset..][..bytes].to_vec(), shape, dtype, device)
            };
            return Ok(layouts.iter().zip(offsets).map(tensor).collect());
        }
        let blank = |&(shape, dtype): &Layout| Tensor::zeros(shape, dtype, device);
        let tensors: Vec<Tensor> = layouts.iter().map(blank).collect();
        let part = |(to, &offset)| part_of(to, (&slot, offset), (to, 0));
        let parts: Vec<_> = tensors.iter().zip(offsets).map(part).collect();
        self.packing.submit(|engine| engine.copy_parts("unpack", &parts))?;
        self.spare.push(slot);
        Ok(tensors)
    }
}

fn part_of<'a>(whole: &Tensor, from: (&'a Tensor, usize), to: (&'a Tensor, usize)) -> Part<'a> {
    Part { from, to, bytes: whole.0.bytes() }
}
