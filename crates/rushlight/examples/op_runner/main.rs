//! The library's half of `benchmarks/agreement/compare_ops.py`: runs the cases that it wrote to a folder, and
//! writes each one's results and gradients there.

mod case;
mod ops;

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use rushlight::Device;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, folder, device] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: op_runner FOLDER DEVICE".into());
    };
    let (folder, device) = (PathBuf::from(folder), Device::open(device)?);
    let cases: Vec<case::Description> =
        serde_json::from_slice(&std::fs::read(folder.join("cases.json"))?)?;
    for (number, description) in cases.into_iter().enumerate() {
        let run = || -> rushlight::Result<_> {
            let mut case = case::Case::read(description, &folder, &device)?;
            let results = device.step(|| case.results_and_gradients())?;
            let mut types = Vec::new();
            for (position, result) in results.iter().enumerate() {
                result.write_npy(folder.join(format!("{number}-result-{position}.npy")))?;
                types.push(result.dtype().to_string());
            }
            Ok(types)
        };
        // One line for each case: the types of its results, or why there are none.
        match catch_unwind(AssertUnwindSafe(run)) {
            Ok(Ok(types)) => println!("{}", types.join(" ")),
            Ok(Err(error)) => println!("{:?}", error.to_string()),
            Err(_) => println!("panicked"),
        }
    }
    Ok(())
}
