//! Fashion-MNIST, from the files of Debian's `dataset-fashion-mnist` or those in `FASHION_MNIST`.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use flate2::read::GzDecoder;
use rushlight::data::{Dataset, Rng, Sample};

pub const SIDE: usize = 28;

/// Grey images in `-1..=1`, each with one of ten labels.
pub struct FashionMnist {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl FashionMnist {
    /// `part` is `train` or `t10k`.
    pub fn load(part: &str) -> Result<FashionMnist, String> {
        let pixels = read(&format!("{part}-images-idx3-ubyte.gz"), 16)?;
        let labels = read(&format!("{part}-labels-idx1-ubyte.gz"), 8)?;
        if pixels.len() != labels.len() * SIDE * SIDE {
            return Err("images and labels differ in number".into());
        }
        Ok(FashionMnist { pixels, labels })
    }
}

/// A compressed file, without its header.
fn read(name: &str, header: usize) -> Result<Vec<u8>, String> {
    let folder =
        std::env::var_os("FASHION_MNIST").unwrap_or("/usr/share/datasets/fashion-mnist".into());
    let (path, mut bytes) = (PathBuf::from(folder).join(name), Vec::new());
    let advice = "install dataset-fashion-mnist, or set FASHION_MNIST to the folder of its files";
    File::open(&path)
        .and_then(|file| GzDecoder::new(file).read_to_end(&mut bytes))
        .map_err(|error: io::Error| format!("cannot read {}: {error}; {advice}", path.display()))?;
    Ok(bytes.split_off(header.min(bytes.len())))
}

impl Dataset for FashionMnist {
    type Item = (Sample<f32>, i64);

    fn len(&self) -> usize {
        self.labels.len()
    }

    fn sample(&self, index: usize, _: &mut Rng) -> rushlight::Result<Self::Item> {
        let pixels = &self.pixels[index * SIDE * SIDE..][..SIDE * SIDE];
        let values = pixels.iter().map(|&pixel| f32::from(pixel) / 127.5 - 1.0).collect();
        Ok((Sample::new(values, [1, SIDE, SIDE]), self.labels[index].into()))
    }
}
