//! Streams: queues of work that a device may run side by side, and the events that order them.

mod event;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

pub(crate) use self::event::elapsed;
pub use self::event::{Event, TimedEvent};
use crate::engine::{Engine, Lane, recent};
use crate::{DType, Device, Error, ErrorKind, Result, StepOutput, Tensor};

/// A queue of work on a device. A clone is the same stream.
///
/// A stream that uses a tensor or a variable waits by itself for the stream that wrote it, and no
/// memory is reused while a stream may touch it. Streams therefore change the speed of a program
/// and never its results.
///
/// Only CUDA runs streams side by side. On wgpu they share the one queue, and the CPU does the work
/// before the call returns: every order holds there too, and nothing overlaps.
///
/// ```
/// # use rushlight::prelude::*;
/// use rushlight::Stream;
///
/// # let device = Device::cpu()?;
/// let copies = Stream::new("copies", &device)?;
/// let batch = Tensor::from_vec(vec![1.0f32, 2.0], [2], &device);
/// copies.upload(&batch)?; // beside the steps that are still running
/// let total = device.step(|| batch.sum())?; // waits for that copy, on the device
/// assert_eq!(total.item::<f32>()?, 3.0);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    device: Device,
    lane: Option<Arc<Lane>>,
}

impl Stream {
    /// A new stream. A profile calls its lane `name`.
    pub fn new(name: &str, device: &Device) -> Result<Stream> {
        Stream::with_urgency(name, device, false)
    }

    /// An urgent stream's work starts before that which waits in the others.
    pub(crate) fn with_urgency(name: &str, device: &Device, is_urgent: bool) -> Result<Stream> {
        let lane = device.engine().new_lane(name, is_urgent)?;
        Ok(Stream { device: device.clone(), lane: Some(Arc::new(lane)) })
    }

    /// The stream of [`Device::step`], of reads, and of all else that names none.
    pub fn main(device: &Device) -> Stream {
        Stream { device: device.clone(), lane: None }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// [`Device::step`] on this stream, with scratch memory of the stream's own. Inside another
    /// step it is part of that one.
    #[track_caller]
    pub fn step<T: StepOutput>(&self, record: impl FnOnce() -> T) -> Result<T> {
        self.device.step_on(self.lane.as_ref(), record)
    }

    /// Starts copying a tensor that was made from host values to the device, on CUDA through pinned
    /// memory. It leaves any other tensor alone and submits no other work, so a loader's thread
    /// may call it while another records a step.
    ///
    /// # Panics
    /// If the tensor belongs to another device.
    #[track_caller]
    pub fn upload(&self, tensor: &Tensor) -> Result<()> {
        self.check_owns(tensor);
        self.submit(|engine| engine.place(tensor))
    }

    /// Holds back this stream's later work until `event`, as it is recorded now, is complete.
    ///
    /// The host goes on, unless the event is of another device and the two are not both CUDA's.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let Some(recorded) = event.recorded() else { return Ok(()) };
        let is_ordered = self.submit(|engine| match engine.backend.streams() {
            Some(streams) => streams.wait_for(&*recorded.marker).map_err(|e| engine.error(e)),
            None => Ok(recorded.device == self.device),
        })?;
        if is_ordered { Ok(()) } else { event.synchronize() }
    }

    /// The `CUstream`, valid while this stream lives, or `None` on another back end.
    pub fn cuda_handle(&self) -> Option<*mut c_void> {
        let handle = self.submit(|engine| Some(engine.backend.streams()?.handle()));
        handle.map(std::ptr::with_exposed_provenance_mut)
    }

    /// Runs CUDA work of your own, and returns the tensors that it fills.
    ///
    /// `launch` gets the `CUstream`, the `CUdeviceptr` of each of `inputs` and those of new tensors
    /// with the shapes and types of `outputs`, all dense and row-major. The GPU's primary context is
    /// current. It must queue its work on that stream, write only the outputs and not call the
    /// device. That work then waits and is waited for as a step is. No gradient flows through it.
    ///
    /// # Panics
    /// If an input belongs to another device.
    #[track_caller]
    pub fn launch_cuda(
        &self,
        inputs: &[&Tensor],
        outputs: &[(&[usize], DType)],
        launch: impl FnOnce(*mut c_void, &[u64], &[u64]),
    ) -> Result<Vec<Tensor>> {
        let Some(handle) = self.cuda_handle() else {
            let message = format!("{} is not a CUDA device, so it runs no CUDA work", self.device);
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        for input in inputs {
            self.check_owns(input);
        }
        let inputs = self.evaluated(inputs)?;
        let blank = |&(shape, dtype): &(&[usize], DType)| Tensor::zeros(shape, dtype, &self.device);
        let outputs: Vec<Tensor> = outputs.iter().map(blank).collect();
        self.submit(|engine| {
            engine.lend(&inputs, &outputs, Box::new(|read, written| launch(handle, read, written)))
        })?;
        Ok(outputs)
    }

    /// Tensors with the same values, which are on the host or have been submitted.
    pub(crate) fn evaluated(&self, tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
        let tensors: Vec<Tensor> = tensors.iter().map(|tensor| tensor.behind_aliases()).collect();
        let lazy: Vec<&Tensor> = tensors.iter().filter(|tensor| !tensor.has_values()).collect();
        if !lazy.is_empty() {
            self.device.await_ranks();
            self.submit(|engine| self.device.evaluate(engine, &lazy))?;
        }
        Ok(tensors)
    }

    /// Submits the assignments so far and this thread's lazy tensors, and calls `then`.
    pub(crate) fn after_lazy_work<T>(&self, then: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        let results = recent::take_results(&self.device);
        self.device.await_ranks();
        self.submit(|engine| {
            self.device.evaluate(engine, &Vec::from_iter(&results))?;
            then(engine)
        })
    }

    /// Its back end's queue, unless it is the main stream or the device has only one.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn queue(&self) -> Option<&rushlight_ir::streams::Queue> {
        self.lane.as_ref()?.queue.as_ref()
    }

    pub(crate) fn submit<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.device.engine().on(self.lane.as_ref(), work)
    }

    #[track_caller]
    pub(crate) fn check_owns(&self, tensor: &Tensor) {
        assert!(*tensor.device() == self.device, "{self:?} was given {tensor:?} of another device");
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Stream) -> bool {
        let id = |stream: &Stream| stream.lane.as_ref().map(|lane| lane.id);
        self.device == other.device && id(self) == id(other)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.lane.as_ref().map_or("main", |lane| &lane.name);
        write!(f, "Stream({name} on {})", self.device)
    }
}
