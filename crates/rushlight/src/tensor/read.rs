//! Bringing values back to the host.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use rushlight_ir::backend::Download;

use crate::device::executor::arrival;
use crate::engine::Mark;
use crate::engine::node::{Data, Kind, Recipe};
use crate::{DType, Device, Element, Result, Tensor};

impl Tensor {
    /// Evaluates the tensor and starts copying it to the host, without waiting for either.
    pub fn read(&self) -> Result<Readback> {
        let device = self.device().clone();
        let (tensor, mut engine) = self.computed()?;
        let download = engine.download(&tensor)?;
        let mark = engine.health.mark();
        drop(engine);
        Ok(Readback { download, mark, dtype: self.dtype(), count: self.numel(), device })
    }

    /// Queues the work that this tensor still needs, if any.
    pub(crate) fn compute(&self) -> Result<()> {
        self.computed().map(drop)
    }

    /// The tensor that then has the values, with the engine still locked.
    fn computed(&self) -> Result<(Tensor, std::sync::MutexGuard<'_, crate::engine::Engine>)> {
        let device = self.device();
        // A communicator's own worker reads such tensors.
        let is_evaluated = self.behind_aliases().has_values();
        let mut engine = if is_evaluated { device.engine() } else { device.engine_for_flush() };
        let tensor = self.behind_aliases();
        if !tensor.has_values() {
            device.evaluate(&mut engine, &[&tensor])?;
        } else if engine.deferred.is_some() {
            device.evaluate(&mut engine, &[])?;
        }
        Ok((tensor, engine))
    }

    /// Waits for the elements, in row-major order. See [`Element`] for the types that fit.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read()?.to_vec()
    }

    /// Waits for the only element.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        assert!(self.numel() == 1, "item needs exactly one element, not {self:?}");
        self.read()?.item()
    }

    /// Waits for the elements, little-endian and in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read()?.into_bytes()
    }

    /// The same values on `device`. Between devices this waits for them.
    ///
    /// # Panics
    /// If a gradient would have to cross devices: [`Tensor::detach`] the tensor first.
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        if self.device() == device {
            return Ok(self.clone());
        }
        assert!(!self.requires_grad(), "to_device has no gradient rule: detach {self:?} first");
        Ok(Tensor::from_bytes(self.to_bytes()?, self.shape(), self.dtype(), device))
    }

    /// Whether its values are on the host or have been submitted.
    pub(crate) fn has_values(&self) -> bool {
        matches!(self.0.state().data, Some(Data::Stored(_) | Data::Host(_)))
    }

    /// The bytes of a tensor that has not left the host yet.
    pub(crate) fn host_bytes(&self) -> Option<Arc<Vec<u8>>> {
        match &self.0.state().data {
            Some(Data::Host(bytes)) => Some(bytes.clone()),
            _ => None,
        }
    }

    /// [`Tensor::to_bytes`], without the trip to the device for bytes that have not left the host.
    pub(crate) fn shared_bytes(&self) -> Result<Arc<Vec<u8>>> {
        match self.host_bytes() {
            Some(bytes) => Ok(bytes),
            None => self.to_bytes().map(Arc::new),
        }
    }

    /// The tensor that this one merely renames, so that reading a parameter copies nothing on the device.
    pub(crate) fn behind_aliases(&self) -> Tensor {
        let mut tensor = self.clone();
        loop {
            let state = tensor.0.state();
            let behind = match (&state.data, &state.recipe) {
                (None, Some(Recipe { kind, args }))
                    if !matches!(kind, Kind::Op(_) | Kind::Collective(_) | Kind::Version) =>
                {
                    args[0].clone()
                }
                _ => {
                    drop(state);
                    return tensor;
                }
            };
            drop(state);
            tensor = behind;
        }
    }
}

/// A tensor's values on their way to the host, from [`Tensor::read`].
pub struct Readback {
    download: Box<dyn Download>,
    mark: Mark,
    dtype: DType,
    count: usize,
    device: Device,
}

impl Readback {
    /// Submits the assignments so far, and a read that ends when the device has done all its work.
    pub(crate) fn of_nothing(device: &Device) -> Result<Readback> {
        device.flush()?;
        let mut engine = device.engine();
        let nothing = engine.allocate(0)?;
        let download = engine.backend.download(&nothing, 0).map_err(|error| engine.error(error))?;
        let mark = engine.health.mark();
        Ok(Readback { download, mark, dtype: DType::F32, count: 0, device: device.clone() })
    }

    /// Whether the values have arrived, so that taking them will not wait.
    pub fn is_ready(&self) -> bool {
        self.download.is_ready()
    }

    /// Resolves once the values have arrived, under any executor. A browser cannot wait, so there
    /// every read from the GPU goes through this.
    ///
    /// ```
    /// # async fn show(loss: rushlight::Tensor) -> rushlight::Result<()> {
    /// let loss: f32 = loss.read()?.ready().await?.item()?;
    /// # Ok(()) }
    /// ```
    pub async fn ready(self) -> Result<Readback> {
        let download = arrival(self.download).await;
        let download = download.map_err(|error| self.device.engine().error(error))?;
        Ok(Readback { download, ..self })
    }

    /// Waits for the elements, little-endian and in row-major order.
    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let result = self.download.wait();
        let mut engine = self.device.engine();
        let (bytes, fault) = result.map_err(|error| engine.error(error))?;
        engine.settle(self.mark, fault)?;
        Ok(bytes)
    }

    /// Waits for the values without the engine's lock, which another thread's step may hold for long.
    pub(crate) fn arrived(self) -> Result<Readback> {
        let ended = self.download.wait().map_err(|error| self.device.engine().error(error))?;
        Ok(Readback { download: Box::new(ended), ..self })
    }

    /// Waits for the elements, in row-major order. See [`Element`] for the types that fit.
    #[track_caller]
    #[allow(clippy::wrong_self_convention, reason = "it mirrors Tensor::to_vec")]
    pub fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        let Some(decode) = T::decoder(self.dtype) else {
            panic!("a {} tensor cannot be read as {}: cast it", self.dtype, type_name::<T>());
        };
        Ok(decode(&self.into_bytes()?))
    }

    /// Waits for the only element.
    #[track_caller]
    pub fn item<T: Element>(self) -> Result<T> {
        assert!(self.count == 1, "item needs exactly one element, not {}", self.count);
        Ok(self.to_vec()?[0])
    }
}

impl fmt::Debug for Readback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Readback({} x {} from {})", self.count, self.dtype, self.device)
    }
}
