//! `metrics.jsonl`, which has each step exactly once.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use rushlight::Result;

use crate::Metrics;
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
        let lines =
            File::open(&self.path).into_iter().flat_map(|it| BufReader::new(it).split(b'\n'));
        lines.map_while(io::Result::ok).filter_map(|line| serde_json::from_slice(&line).ok())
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
        let (mut reader, mut line) = (BufReader::new(&file), Vec::new());
        let (mut read, mut end, mut kept) = (0, 0, 0);
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            read += line.len() as u64;
            match serde_json::from_slice::<Metrics>(&line) {
                Ok(metrics) if metrics.step >= step => break,
                Ok(_) => (end, kept) = (read, kept + 1),
                // One damaged line should not cost those after it.
                Err(_) => {}
            }
            line.clear();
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

#[cfg(test)]
mod tests {
    use std::fs;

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
}
