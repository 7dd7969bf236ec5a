//! Finding and opening devices. This is the one file that names the back ends.

use super::info::DeviceInfo;
use crate::{Device, Error, ErrorKind, Result};

impl Device {
    /// The processor that runs this program.
    pub fn cpu() -> Result<Device> {
        Device::cpu_instead_of(Vec::new())
    }

    fn cpu_instead_of(passed_over: Vec<String>) -> Result<Device> {
        let backend = rushlight_cpu::open().map_err(|error| Error::from_backend("cpu", error))?;
        Ok(Device::from_backend(backend, passed_over))
    }

    /// The NVIDIA GPU with this number.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        match rushlight_cuda::open(ordinal) {
            Ok(backend) => Ok(Device::from_backend(backend, Vec::new())),
            Err(error) => Err(Error::from_backend(&format!("cuda:{ordinal}"), error)),
        }
    }

    /// The first NVIDIA GPU if it can be used, else the CPU. See [`Device::passed_over`].
    pub fn best() -> Result<Device> {
        match Device::cuda(0) {
            Err(error) if rushlight_cuda::hardware_present() => {
                Device::cpu_instead_of(vec![error.to_string()])
            }
            result => result.or_else(|_| Device::cpu()),
        }
    }

    /// The device that `id` names: `auto`, `cpu`, `cuda` or `cuda:N`.
    pub fn open(id: &str) -> Result<Device> {
        let ordinal = id.strip_prefix("cuda:").and_then(|number| number.parse().ok());
        match (id, ordinal) {
            ("auto", _) => Device::best(),
            ("cpu", _) => Device::cpu(),
            ("cuda", _) => Device::cuda(0),
            (_, Some(ordinal)) => Device::cuda(ordinal),
            _ => Err(Error::new(
                ErrorKind::Invalid,
                format!("unknown device {id:?}: use auto, cpu, cuda or cuda:N"),
            )),
        }
    }

    /// The devices of this machine, best first, and the reason of each back end that found none.
    pub fn list() -> (Vec<DeviceInfo>, Vec<String>) {
        let (mut devices, reasons) = match rushlight_cuda::list() {
            Ok(devices) => (devices, Vec::new()),
            Err(error) => (Vec::new(), vec![error.to_string()]),
        };
        devices.push(rushlight_cpu::info());
        (devices.into_iter().map(DeviceInfo).collect(), reasons)
    }
}
