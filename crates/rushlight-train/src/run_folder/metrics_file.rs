//! `metrics.jsonl`, which has each step exactly once.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::iter;
use std::path::PathBuf;

use rushlight::Result;

use crate::Metrics;
use crate::data::limits;
use crate::errors::cannot;

/// Opened at its first use, so that a run that is refused leaves it alone.
pub(super) struct MetricsFile {
    path: PathBuf,
    file: Option<File>,
}

impl MetricsFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None }
    }

    pub fn is_empty(&self) -> bool {
        match self.path.metadata() {
            Ok(metadata) => metadata.len() == 0,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    /// The lines that can be read.
    pub fn read(&self) -> impl Iterator<Item = Metrics> + use<> {
        let mut reader = File::open(&self.path).ok().map(BufReader::new);
        let lines = iter::from_fn(move || next_line(reader.as_mut()?).ok()?);
        lines.filter_map(|(line, _)| serde_json::from_slice(&line).ok())
    }

    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let mut line = serde_json::to_vec(metrics).expect("numbers always serialize");
        line.push(b'\n');
        self.with_file(|mut file| file.write_all(&line))
    }

    pub fn sync(&mut self) -> Result<()> {
        self.with_file(File::sync_data)
    }

    /// Keeps the steps before `last`, and ends the file with that one.
    pub fn rewind(&mut self, last: Option<&Metrics>) -> Result<()> {
        let step = last.map_or(1, |last| last.step);
        if last.is_none() && !self.is_empty() {
            log::warn!(
                "no checkpoint was saved, so the steps in {} start afresh",
                self.path.display()
            );
        }
        self.file = None;
        let kept = self.cut_before(step).map_err(|error| cannot("rewrite", &self.path, error))?;
        if kept + 1 < step {
            let (path, lost) = (self.path.display(), step - 1 - kept);
            log::warn!("{path} has lost {lost} of the steps before step {step}");
        }
        if let Some(last) = last {
            self.append(last)?;
        }
        Ok(())
    }

    /// Cuts the file after its last whole line of a step before `step`, and counts those lines.
    fn cut_before(&self, step: usize) -> io::Result<usize> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&self.path)?;
        let mut reader = BufReader::new(&file);
        let (mut read, mut end, mut kept) = (0, 0, 0);
        while let Some((line, length)) = next_line(&mut reader)? {
            read += length as u64;
            match serde_json::from_slice::<Metrics>(&line) {
                _ if !line.ends_with(b"\n") => {}
                Ok(metrics) if metrics.step >= step => break,
                Ok(_) => (end, kept) = (read, kept + 1),
                // One damaged line should not cost those after it.
                Err(_) => {}
            }
        }
        file.set_len(end)?;
        Ok(kept)
    }

    fn with_file(&mut self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let failed = |error| cannot("write", &self.path, error);
        let file = match self.file.take() {
            Some(file) => file,
            None => File::options().append(true).create(true).open(&self.path).map_err(failed)?,
        };
        write(self.file.insert(file)).map_err(failed)
    }
}

/// The next line and its length. Only the start is kept of one that is past the limit.
fn next_line(reader: &mut impl BufRead) -> io::Result<Option<(Vec<u8>, usize)>> {
    let mut line = Vec::new();
    let mut length = reader.by_ref().take(limits::ROW_BYTES as u64).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        length += reader.skip_until(b'\n')?;
    }
    Ok((length > 0).then_some((line, length)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[test]
    fn rewinding_drops_later_steps_and_a_torn_line() {
        let line =
            |step| format!("{{\"step\":{step},\"loss\":null,\"lr\":0.1,\"grad_norm\":2.5}}\n");
        let lines = |steps: &[usize]| steps.iter().map(|&step| line(step)).collect::<String>();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        for (before, after) in [
            (lines(&[1, 2, 3, 4, 5]) + "{\"st", lines(&[1, 2, 3])),
            (lines(&[1, 2]) + "{\"step\":3,\"lo", lines(&[1, 2, 3])),
            (lines(&[1]) + "\n" + &lines(&[2, 3, 4]), lines(&[1]) + "\n" + &lines(&[2, 3])),
            (String::new(), lines(&[3])),
        ] {
            fs::write(&path, before).unwrap();
            let last = serde_json::from_str(&line(3)).unwrap();
            MetricsFile::new(path.clone()).rewind(Some(&last)).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), after);
        }
    }

    #[test]
    fn a_line_past_the_limit_is_passed_over_whole() {
        let line = |step| json!(Metrics::new(step, 1.0, 0.1, 2.5, false)).to_string() + "\n";
        let kept = line(1) + &"\0".repeat(limits::ROW_BYTES) + &line(9) + &line(2);
        let folder = tempfile::tempdir().unwrap();
        let file = MetricsFile::new(folder.path().join("metrics.jsonl"));
        fs::write(&file.path, kept.clone() + &line(3)).unwrap();
        assert!(file.read().map(|metrics| metrics.step).eq([1, 2, 3]));
        assert_eq!(file.cut_before(3).unwrap(), 2);
        assert!(fs::read_to_string(&file.path).unwrap() == kept);
    }
}
