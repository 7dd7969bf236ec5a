//! Compressed files and archives.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path};

use tempfile::TempDir;
use zip::ZipArchive;

use super::limits;

const COMPRESSIONS: [&str; 6] = ["gz", "gzip", "zst", "zstd", "xz", "bz2"];
/// Four times what `xz -9` asks for.
const XZ_KIB: u32 = 256 << 10;

/// Whether `path` ends in the extension of a compression.
pub(super) fn is_compressed(path: &Path) -> bool {
    let last = path.extension().unwrap_or_default();
    COMPRESSIONS.iter().any(|it| last.eq_ignore_ascii_case(it))
}

/// The extension in lower case, looking past that of a compression.
pub(super) fn extension(path: &Path) -> String {
    if is_compressed(path) {
        return extension(&path.with_extension(""));
    }
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The bytes of `file`, unpacked if they start like those of a compression.
pub(super) fn unpacked(file: File) -> io::Result<Box<dyn Read>> {
    let left = limits::unpacked_bytes(file.metadata()?.len());
    let mut file = BufReader::new(file);
    let unpacker: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(file, true, XZ_KIB))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(file))
        }
        _ => return Ok(Box::new(file)),
    };
    Ok(Box::new(Unpacking { unpacker, left }))
}

pub(super) fn is_archive(path: &Path) -> bool {
    matches!(extension(path).as_str(), "zip" | "tar" | "tgz")
}

/// A temporary folder with the files of `archive`.
pub(super) fn extract(archive: &Path) -> io::Result<TempDir> {
    let name = archive.file_name().unwrap_or_default();
    let (file, folder) = (File::open(archive)?, TempDir::with_suffix(name)?);
    let (mut left, mut files) = (limits::unpacked_bytes(file.metadata()?.len()), 0);
    let mut write = |name: &Path, content: &mut dyn Read| {
        let problem = |what| io::Error::other(format!("{name:?} {what}; unpack it yourself"));
        if !name.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir)) {
            return Err(problem("leads out of the archive"));
        }
        files += 1;
        if files > limits::ARCHIVE_FILES {
            return Err(problem("is one file too many"));
        }
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let mut file = File::create_new(&path).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => problem("is in it twice"),
            _ => error,
        })?;
        let stored = io::copy(&mut Unpacking { unpacker: content, left }, &mut file)?;
        left = left_after_unpacking(&path, left)?.min(left - stored);
        Ok(())
    };
    if extension(archive) == "zip" {
        let damaged = |error| {
            io::Error::other(format!(
                "it is damaged, has a password or is packed in a rare way ({error}); unpack it yourself"
            ))
        };
        let mut archive = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
        for index in 0..archive.len() {
            let mut member = archive.by_index(index).map_err(damaged)?;
            if member.is_file() {
                // Windows has written archives with its own separator.
                let name = member.name().map_err(damaged)?.replace('\\', "/");
                write(Path::new(&name), &mut member)?;
            }
        }
    } else {
        for member in tar::Archive::new(unpacked(file)?).entries()? {
            let mut member = member?;
            if member.header().entry_type().is_file() {
                let name = member.path()?.into_owned();
                write(&name, &mut member)?;
            }
        }
    }
    Ok(folder)
}

/// A compressed file in an archive counts as what it unpacks to, or the two limits would multiply.
fn left_after_unpacking(path: &Path, left: u64) -> io::Result<u64> {
    let mut content = Unpacking { unpacker: unpacked(File::open(path)?)?, left };
    match io::copy(&mut content, &mut io::sink()) {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(error),
        // Damage matters only if the file is read.
        _ => Ok(content.left),
    }
}

struct Unpacking<R> {
    unpacker: R,
    left: u64,
}

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.unpacker.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => error,
            _ => io::Error::other(format!("it is damaged or cut short ({error}); copy it again")),
        })?;
        let too_far = || io::Error::new(io::ErrorKind::FileTooLarge, limits::expands_too_far());
        self.left = self.left.checked_sub(count as u64).ok_or_else(too_far)?;
        Ok(count)
    }
}
