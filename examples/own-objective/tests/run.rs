//! The example as its user would run it.

use std::fs;
use std::process::Command;

#[test]
fn it_finds_the_quantile_resumes_and_reports() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    // For each x, y is spread evenly from x to x + 1.
    let row = |n: u32| format!("{},{}\n", n % 3, f64::from(n % 3) + f64::from(n / 3) / 200.0);
    fs::write(path("rows.csv"), "x,y\n".to_owned() + &String::from_iter((0..600).map(row)))
        .unwrap();
    let run = |flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_own-objective"));
        command.args(flags.split(' ')).current_dir(folder.path()).env("CUDA_VISIBLE_DEVICES", "");
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let said =
        run("--data rows.csv --out run --lr 0.02 --save-every 300 --val-fraction 0.3 --steps 400");
    let bound: f64 = said.split_whitespace().last().unwrap().parse().unwrap();
    assert!((bound - 1.9).abs() < 0.06, "{said}");
    let report = fs::read_to_string(path("run/report.html")).unwrap();
    assert!(report.contains("Before training") && report.contains("400 of 400"), "{report}");

    let weights = fs::read(path("run/model/model.safetensors")).unwrap();
    fs::remove_file(path("run/checkpoints/step-00000400.safetensors")).unwrap();
    fs::remove_dir_all(path("run/model")).unwrap();
    assert_eq!(run("--out run --resume"), said);
    assert!(fs::read(path("run/model/model.safetensors")).unwrap() == weights);
}
