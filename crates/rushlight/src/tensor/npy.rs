//! NumPy's `.npy` files.

use std::fs;
use std::path::Path;

use crate::error::invalid;
use crate::files::{io_error, write_whole};
use crate::{DType, Device, Result, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The data starts at a multiple of this.
const ALIGNMENT: usize = 64;

/// NumPy's codes, without the byte order, for the types that both have.
const CODES: [(&str, DType); 7] = [
    ("f4", DType::F32),
    ("f2", DType::F16),
    ("i8", DType::I64),
    ("i4", DType::I32),
    ("u4", DType::U32),
    ("u1", DType::U8),
    ("b1", DType::Bool),
];

impl Tensor {
    /// Reads a `.npy` file in either byte order and either order of dimensions.
    ///
    /// `float64` is rounded to `f32`, and `int8`, `int16` and `uint16` become `i32`.
    pub fn read_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
        let path = path.as_ref();
        let file = fs::read(path).map_err(|error| io_error("read", path, &error))?;
        decode(file, device)
            .map_err(|cause| invalid(format!("cannot read {} as .npy: {cause}", path.display())))
    }

    /// Waits for the elements and writes a `.npy` file, with `bf16` as `float32`. A file that is
    /// already at `path` stays until the new one is whole.
    pub fn write_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        let Some((code, _)) = CODES.iter().find(|(_, dtype)| *dtype == self.dtype()) else {
            return self.to(DType::F32).write_npy(path);
        };
        let (path, data) = (path.as_ref(), self.to_bytes()?);
        let order = if self.dtype().size() == 1 { '|' } else { '<' };
        let shape: String = self.shape().iter().map(|size| format!("{size}, ")).collect();
        let header =
            format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
        let before = MAGIC.len() + 4;
        let length = (before + header.len() + 1).next_multiple_of(ALIGNMENT) - before;
        let stated = u16::try_from(length).map_err(|_| invalid("too many dimensions for .npy"))?;
        let header = format!("{header:width$}\n", width = length - 1);
        let parts = [MAGIC, &[1, 0], &stated.to_le_bytes(), header.as_bytes(), &data];
        write_whole(path, |file| parts.iter().try_for_each(|part| file.write_all(part)))
            .map_err(|error| io_error("write", path, &error))
    }
}

struct Header {
    descr: String,
    is_column_major: bool,
    shape: Vec<usize>,
    /// Where the data starts in the file.
    end: usize,
}

impl Header {
    fn of(file: &[u8]) -> Result<Header, String> {
        let (length, rest) = match file.strip_prefix(MAGIC) {
            Some([1, 0, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
            Some([2 | 3, 0, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
            Some([major @ (4..), minor, ..]) => {
                return Err(format!("it has the unknown version {major}.{minor}"));
            }
            _ if file.starts_with(b"PK") => return Err("it is a zip archive, such as .npz".into()),
            _ => return Err("it does not start as one".into()),
        };
        let text = rest.get(..length as usize).ok_or("it ends inside its header")?;
        let end = file.len() - rest.len() + text.len();
        let text: String =
            String::from_utf8_lossy(text).replace('"', "'").split_whitespace().collect();
        let between = |key: &str, open: &str, close: &[char]| {
            let (_, rest) = text.split_once(&format!("'{key}':{open}"))?;
            Some(rest.split_once(close)?.0)
        };
        let descr = between("descr", "'", &['\'']).ok_or("it holds no array of plain numbers")?;
        let is_column_major = match between("fortran_order", "", &[',', '}']) {
            Some("True") => true,
            Some("False") => false,
            _ => return Err("its header has no valid fortran_order".into()),
        };
        let shape = between("shape", "(", &[')'])
            .and_then(|sizes| sizes.split_terminator(',').map(|size| size.parse().ok()).collect())
            .ok_or("its header has no valid shape")?;
        Ok(Header { descr: descr.into(), is_column_major, shape, end })
    }
}

/// Turns the little-endian bytes of a type that tensors lack into those of `f32` or `i32`.
type Conversion = fn(&[u8]) -> [u8; 4];

fn decode(mut file: Vec<u8>, device: &Device) -> Result<Tensor, String> {
    let Header { descr, is_column_major, mut shape, end } = Header::of(&file)?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let (dtype, size, conversion): (DType, usize, Option<Conversion>) = match code {
        "f8" => {
            (DType::F32, 8, Some(|x| (bytemuck::pod_read_unaligned::<f64>(x) as f32).to_le_bytes()))
        }
        "i1" => (DType::I32, 1, Some(|x| i32::from(x[0].cast_signed()).to_le_bytes())),
        "i2" => {
            (DType::I32, 2, Some(|x| i32::from(i16::from_le_bytes([x[0], x[1]])).to_le_bytes()))
        }
        "u2" => (DType::I32, 2, Some(|x| [x[0], x[1], 0, 0])),
        _ => match CODES.iter().find(|(known, _)| *known == code) {
            Some(&(_, dtype)) => (dtype, dtype.size(), None),
            None => return Err(format!("no tensor holds its type {descr}")),
        },
    };
    file.drain(..end);
    if !super::is_possible(&shape)
        || shape.iter().product::<usize>().checked_mul(size) != Some(file.len())
    {
        return Err(format!("{shape:?} of {descr} does not fit its {} bytes of data", file.len()));
    }
    if descr.starts_with('>') {
        file.chunks_mut(size).for_each(<[u8]>::reverse);
    }
    if let Some(conversion) = conversion {
        file = file.chunks(size).flat_map(conversion).collect();
    }
    if !is_column_major {
        return Ok(Tensor::from_bytes(file, shape, dtype, device));
    }
    shape.reverse();
    let order = Vec::from_iter((0..shape.len()).rev());
    Ok(Tensor::from_bytes(file, shape, dtype, device).permute(order))
}
