//! `rushlight report`.

use std::path::PathBuf;

use clap::Args;
use rushlight::Result;
use rushlight_train::compare_runs;

use crate::output;

#[derive(Args)]
pub struct Flags {
    /// The folders of runs, finished or not
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Where the page goes
    #[arg(long, value_name = "PAGE.html", default_value = "comparison.html")]
    out: PathBuf,
}

pub fn run(Flags { runs, out }: &Flags) -> Result<()> {
    compare_runs(runs, out)?;
    output::result(format_args!("The comparison is in {}", out.display()))
}
