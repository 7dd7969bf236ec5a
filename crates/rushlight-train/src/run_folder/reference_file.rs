//! `reference.json`: the starting model's scores of the answers in a run on preferences.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};

use rushlight::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{REFERENCE, RunFolder, write_whole};
use crate::errors::cannot;

const VERSION: u32 = 1;

type Scores = BTreeMap<u64, f32>;

#[derive(Deserialize, Serialize)]
struct Stored<'a> {
    version: u32,
    /// What decides the scores, beside the answers.
    scorer: Cow<'a, Value>,
    scores: Cow<'a, Scores>,
}

impl RunFolder {
    /// Those that `scorer` has given so far. What cannot be read is left to be scored again.
    pub fn reference_scores(&self, scorer: &Value) -> Result<Scores> {
        let path = self.path.join(REFERENCE);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Scores::new()),
            opened => opened.map_err(|error| cannot("read", &path, error))?,
        };
        // It grows with the data, so it has no limit, and is read only as far as it is sound.
        let stored = match serde_json::from_reader::<_, Stored<'_>>(BufReader::new(file)) {
            Err(error) if error.is_io() => return Err(cannot("read", &path, error)),
            parsed => parsed.inspect_err(|error| {
                log::warn!("{} is damaged, so it is made again: {error}", path.display())
            }),
        };
        let own = stored.ok().filter(|it| it.version == VERSION && *it.scorer == *scorer);
        Ok(own.map(|it| it.scores.into_owned()).unwrap_or_default())
    }

    pub fn keep_reference_scores(&self, scorer: &Value, scores: &Scores) -> Result<()> {
        let stored = Stored {
            version: VERSION,
            scorer: Cow::Borrowed(scorer),
            scores: Cow::Borrowed(scores),
        };
        write_whole(
            &self.path.join(REFERENCE),
            &serde_json::to_string(&stored).expect("it is JSON"),
        )
    }
}
