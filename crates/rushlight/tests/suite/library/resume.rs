//! Checkpoints across processes. Each test here runs itself again as the other process.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use rushlight::checkpoint::{Checkpoints, Value, json};
use rushlight::nn::StateDict;
use rushlight::optim::WeightAverage;

use super::*;

const FOLDER_VARIABLE: &str = "RUSHLIGHT_TEST_CHILD_FOLDER";
const STEPS: usize = 15;

fn folder_from_parent() -> Option<PathBuf> {
    env::var_os(FOLDER_VARIABLE).map(PathBuf::from)
}

/// Runs the calling test again, through a `command` that starts this executable.
fn run_as_child(command: &mut Command, folder: &Path) {
    let test = std::thread::current().name().unwrap().to_owned();
    let output = command.args(["--exact", &test]).env(FOLDER_VARIABLE, folder).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

#[derive(Module)]
struct Noisy {
    up: Linear,
    dropout: Dropout,
    down: Linear,
}

/// Trains on ten shuffled samples from the last checkpoint until step `stop`. Gives the rows and
/// loss of every step so far, and the weights and their average.
fn train(folder: &Path, device: &Device, stop: usize) -> Result<(Value, [StateDict; 2])> {
    device.seed(11);
    let samples = device.step(|| Tensor::randn([10, 4], device))?;
    let (up, down) = (Linear::new(4, 8, device)?, Linear::new(8, 1, device)?);
    let model = Noisy { up, dropout: Dropout::new(0.3), down };
    let mut optimizer = AdamW::new(&model)?.clip(1.0);
    let mut average = WeightAverage::new(&model, 0.9)?;
    let schedule = Schedule::cosine(0.05, STEPS).warmup(2);
    let mut checkpoints = Checkpoints::new(folder, device)?.schedule(&schedule);

    let (mut start, mut position) = (0, json!({"order": [], "history": []}));
    let parts: [(_, &dyn Stateful); 3] =
        [("model", &model), ("adamw", &optimizer), ("ema", &average)];
    if let Some(resumed) = checkpoints.resume(&parts)? {
        (start, position) = (resumed.step(), resumed.position().clone());
    }
    for step in start..stop {
        if step % 5 == 0 {
            let keys: Vec<f32> = Tensor::rand([10], device).to_vec()?;
            let mut order: Vec<usize> = (0..10).collect();
            order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
            position["order"] = json!(order);
        }
        let rows = [0, 1].map(|at| position["order"][step % 5 * 2 + at].as_i64().unwrap());
        optimizer.set_lr(schedule.lr(step));
        let loss = device.step(|| {
            let batch = samples.index_select(0, &Tensor::from_vec(rows.to_vec(), [2], device));
            let hidden = model.up.forward(&(batch + Tensor::randn([2, 4], device) * 0.1)).gelu();
            let loss = (model.down.forward(&model.dropout.forward(&hidden)) - 1.0).square().mean();
            optimizer.step(loss.backward());
            average.update();
            loss
        })?;
        position["history"].as_array_mut().unwrap().push(json!([rows, loss.item::<f32>()?]));
    }
    let parts: [(_, &dyn Stateful); 3] =
        [("model", &model), ("adamw", &optimizer), ("ema", &average)];
    checkpoints.save(stop, &parts, position.clone())?;
    checkpoints.wait()?;
    Ok((position, [model.state_dict()?, average.state_dict()?]))
}

#[test]
fn a_run_that_stops_at_and_inside_an_epoch_ends_like_an_unbroken_one() {
    let folder_for = |root: &Path, device: &Device| root.join(device.info().id().replace(':', ""));
    if let Some(root) = folder_from_parent() {
        return on_every_device(|device| {
            let folder = folder_for(&root, device);
            train(&folder, device, if folder.exists() { 7 } else { 5 }).map(drop)
        });
    }
    let (broken, unbroken) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for _ in 0..2 {
        run_as_child(&mut Command::new(env::current_exe().unwrap()), broken.path());
    }
    on_every_device(|device| {
        let folder = folder_for(broken.path(), device);
        assert_eq!(file_names(&folder), ["step-00000005.safetensors", "step-00000007.safetensors"]);
        let expected = train(&folder_for(unbroken.path(), device), device, STEPS)?;
        assert_eq!(train(&folder, device, STEPS)?, expected);
        Ok(())
    });
}

/// A limit on the size of files stands in for a full disk: the write fails part of the way.
#[cfg(unix)]
#[test]
fn a_write_that_runs_out_of_room_is_reported_and_leaves_the_last_checkpoints() -> Result<()> {
    use super::checkpoint::{Run, saved_run};

    let device = testing::oracle();
    if let Some(folder) = folder_from_parent() {
        let mut run = Run::new(&folder, &device)?;
        run.resume()?;
        run.save(3)?;
        assert_error(run.save(4), &["cannot write", "step-00000003"]);
        return run.checkpoints.wait();
    }
    let (folder, _) = saved_run(&device)?;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"trap '' XFSZ; ulimit -f 1; exec "$0" "$@""#])
        .arg(env::current_exe().unwrap());
    run_as_child(&mut shell, folder.path());
    assert_eq!(
        file_names(folder.path()),
        ["step-00000001.safetensors", "step-00000002.safetensors"]
    );
    assert_eq!(Run::new(folder.path(), &device)?.resume()?.unwrap().step(), 2);
    Ok(())
}
