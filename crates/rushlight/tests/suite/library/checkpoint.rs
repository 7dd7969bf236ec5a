use std::fs;
use std::path::{Path, PathBuf};

use rushlight::ErrorKind;
use rushlight::checkpoint::{Checkpoints, Resumed, json};

use super::*;

/// A tiny run with its checkpoints.
pub(super) struct Run {
    model: Tracked,
    optimizer: AdamW,
    pub checkpoints: Checkpoints,
}

impl Run {
    pub fn new(folder: &Path, device: &Device) -> Result<Run> {
        let model = Tracked::new(device)?;
        let optimizer = AdamW::new(&model)?.lr(0.1).weight_decay(0.0);
        let checkpoints = Checkpoints::new(folder, device)?
            .settings(json!({"batch": 2, "clip": 0.1 + 0.2}))
            .fingerprint("poems")
            .schedule(&Schedule::linear(0.1, 10))
            .conditions(json!({"ranks": 1}));
        Ok(Run { model, optimizer, checkpoints })
    }

    fn with(self, change: impl FnOnce(Checkpoints) -> Checkpoints) -> Run {
        Run { checkpoints: change(self.checkpoints), ..self }
    }

    fn train(&mut self, gradient: f32) {
        self.optimizer.step(uniform_gradients(&self.model, gradient));
        self.model.batches.increment();
    }

    pub fn save(&mut self, step: usize) -> Result<()> {
        let parts: [(_, &dyn Stateful); 2] =
            [("model", &self.model), ("optimizer", &self.optimizer)];
        self.checkpoints.save(step, &parts, json!({"row": 2 * step}))
    }

    pub fn resume(&mut self) -> Result<Option<Resumed>> {
        self.checkpoints.resume(&[("model", &self.model), ("optimizer", &self.optimizer)])
    }
}

/// A folder with the checkpoints of steps 1 and 2, and the path of the second.
pub(super) fn saved_run(device: &Device) -> Result<(tempfile::TempDir, PathBuf)> {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Run::new(folder.path(), device)?;
    run.model.layer.bias().unwrap().assign(&Tensor::ones([3], DType::F32, device));
    assert!(run.resume()?.is_none());
    for step in [1, 2] {
        run.train(step as f32);
        run.save(step)?;
    }
    // This is submitted while step 2 may still be on its way to the disk.
    device.step(|| run.train(100.0))?;
    run.checkpoints.wait()?;
    let newest = folder.path().join("step-00000002.safetensors");
    Ok((folder, newest))
}

fn check_continues_from_step_two(folder: &Path, device: &Device) -> Result<Resumed> {
    let mut run = Run::new(folder, device)?;
    let resumed = run.resume()?.unwrap();
    assert_eq!((resumed.step(), resumed.position()), (2, &json!({"row": 4})));
    assert_eq!(run.model.batches.get(), 2);
    run.train(-1.0);
    assert_values(&run.model.layer.bias().unwrap().tensor(), &[0.761473; 3]);
    Ok(resumed)
}

#[test]
fn a_checkpoint_holds_the_state_at_its_save_and_resumes_on_any_device() {
    on_every_device(|device| {
        let (folder, newest) = saved_run(device)?;
        let resumed = check_continues_from_step_two(folder.path(), device)?;
        assert!(resumed.changes().is_empty() && resumed.path() == newest);
        on_every_device(|other| check_continues_from_step_two(folder.path(), other).map(drop));
        let elsewhere = check_continues_from_step_two(folder.path(), &testing::oracle())?;
        let is_same_kind = device.info().backend() == testing::oracle().info().backend();
        assert_eq!(elsewhere.changes().join(";").starts_with("device was"), !is_same_kind);
        Ok(())
    });
}

#[test]
fn saving_compiles_and_runs_nothing_on_the_device() {
    on_every_device(|device| {
        let folder = tempfile::tempdir().unwrap();
        let mut run = Run::new(folder.path(), device)?;
        run.model.state_dict()?;
        device.step(|| run.train(1.0))?;
        let runs = || device.stats().plan_hits() + device.stats().plan_misses();
        let before = runs();
        run.save(1)?;
        run.checkpoints.wait()?;
        assert_eq!(runs(), before);
        Ok(())
    });
}

#[test]
fn equal_runs_write_equal_files() -> Result<()> {
    let (one, other) = (saved_run(&testing::oracle())?, saved_run(&testing::oracle())?);
    assert!(fs::read(&one.1).unwrap() == fs::read(&other.1).unwrap());
    Ok(())
}

#[test]
fn a_checkpoint_of_format_one_still_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let fixture = include_bytes!("fixtures/checkpoint-format-1.safetensors");
    fs::write(folder.path().join("step-00000002.safetensors"), fixture).unwrap();
    on_every_device(|device| {
        check_continues_from_step_two(folder.path(), device)?;
        assert_eq!(device.random_state(), rushlight::RandomState::new(7, 0, 3));
        Ok(())
    });
}

#[test]
fn another_dtype_length_or_condition_resumes_with_a_warning() -> Result<()> {
    let device = testing::oracle();
    let (folder, _) = saved_run(&device)?;
    let mut run = Run::new(folder.path(), &device)?
        .with(|it| it.schedule(&Schedule::linear(0.1, 20)).conditions(json!({"ranks": 2})));
    run.model.to_dtype(DType::BF16)?;
    let expected = [
        "conditions.ranks was 1 and is now 2",
        "schedule.steps was 10 and is now 20",
        "dtype was f32 and is now bf16",
    ];
    assert_eq!(run.resume()?.unwrap().changes(), expected);
    assert_values(&run.model.layer.bias().unwrap().tensor(), &[206.0 / 256.0; 3]);
    Ok(())
}

#[test]
fn other_settings_data_or_parts_are_refused_by_name_and_change_nothing() -> Result<()> {
    let device = testing::oracle();
    let (folder, _) = saved_run(&device)?;
    let mut run = Run::new(folder.path(), &device)?.with(|it| {
        it.settings(json!({"batch": 4})).fingerprint("prose").schedule(&Schedule::cosine(0.1, 10))
    });
    let differences = [
        "settings.batch was 2 and is now 4",
        "settings.clip was 0.30000000000000004 and is now null",
        r#"data fingerprint was "poems" and is now "prose""#,
        r#"schedule.decay was "linear" and is now "cosine""#,
    ];
    assert_error(run.resume(), &differences);

    let Run { model, mut checkpoints, .. } = Run::new(folder.path(), &device)?;
    let before = (model.state_dict()?, device.random_state());
    assert_error(checkpoints.resume(&[("model", &model)]), &["`optimizer.step` is unexpected"]);
    assert_error(checkpoints.resume(&[("model", &model.layer)]), &["`model.weight` is missing"]);
    assert_error(checkpoints.resume(&[("a", &model), ("a", &model)]), &["\"a\" is used twice"]);
    assert_eq!((model.state_dict()?, device.random_state()), before);
    Ok(())
}

#[test]
fn damage_anywhere_in_the_newest_checkpoint_falls_back_or_is_harmless() -> Result<()> {
    let device = testing::oracle();
    let (folder, newest) = saved_run(&device)?;
    let whole = fs::read(&newest).unwrap();
    let mut run = Run::new(folder.path(), &device)?;
    let mut outcome = || -> Result<_> {
        let resumed = run.resume()?.unwrap();
        let state = (run.model.state_dict()?, run.optimizer.state_dict()?, device.random_state());
        Ok((resumed.step(), resumed.position().clone(), state))
    };
    let second = outcome()?;
    fs::remove_file(&newest).unwrap();
    let first = outcome()?;
    assert_eq!(first.0, 1);

    for at in (0..whole.len()).step_by(7) {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        fs::write(&newest, flipped).unwrap();
        let found = outcome()?;
        assert!(found == first || found == second, "byte {at}");
        fs::write(&newest, &whole[..at]).unwrap();
        assert_eq!(outcome()?, first, "{at} bytes");
    }
    Ok(())
}

#[test]
fn a_damaged_checkpoint_does_not_push_out_whole_ones() -> Result<()> {
    let device = testing::oracle();
    let (folder, _) = saved_run(&device)?;
    fs::write(folder.path().join("step-00000009.safetensors"), "junk").unwrap();
    let mut run = Run::new(folder.path(), &device)?.with(|it| it.keep(1));
    assert_eq!(run.resume()?.unwrap().step(), 2);
    run.save(3)?;
    run.checkpoints.wait()?;
    assert_eq!(
        file_names(folder.path()),
        ["step-00000003.safetensors", "step-00000009.safetensors.damaged"]
    );

    fs::write(folder.path().join("step-00000003.safetensors"), "junk").unwrap();
    for _ in 0..2 {
        assert_error(run.resume(), &["no checkpoint is whole", "step-00000003"]);
    }
    Ok(())
}

#[test]
fn a_newer_format_is_refused_without_falling_back() -> Result<()> {
    let device = testing::oracle();
    let (folder, newest) = saved_run(&device)?;
    let header = br#"{"__metadata__":{"rushlight.format":"3"}}"#;
    fs::write(&newest, [&(header.len() as u64).to_le_bytes()[..], header].concat()).unwrap();
    let error = Run::new(folder.path(), &device)?.resume().unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && newest.exists());
    assert!(error.to_string().contains("checkpoint format 3"));
    Ok(())
}

#[test]
fn saving_removes_old_checkpoints_and_stale_temporaries_and_nothing_else() -> Result<()> {
    let device = testing::oracle();
    let (folder, _) = saved_run(&device)?;
    for name in ["step-00000007.safetensors.partial", "notes.partial", "step-1.safetensors"] {
        fs::write(folder.path().join(name), "half").unwrap();
    }
    let mut run = Run::new(folder.path(), &device)?;
    run.resume()?;
    run.save(3)?;
    run.save(3)?;
    drop(run);
    let kept = [
        "notes.partial",
        "step-00000002.safetensors",
        "step-00000003.safetensors",
        "step-1.safetensors",
    ];
    assert_eq!(file_names(folder.path()), kept);
    Ok(())
}

#[test]
fn saving_over_another_run_or_out_of_order_is_refused() -> Result<()> {
    let device = testing::oracle();
    let (folder, _) = saved_run(&device)?;
    let mut run = Run::new(folder.path(), &device)?;
    assert_error(run.save(5), &["already has a checkpoint of step 2"]);
    run.resume()?;
    assert_error(run.save(1), &["already has a checkpoint of step 2"]);
    Ok(())
}

#[test]
fn a_position_that_could_not_be_read_back_is_not_saved() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoints = Checkpoints::new(folder.path(), &testing::oracle())?;
    checkpoints.save(1, &[], (0..200).fold(json!(0), |inner, _| json!([inner])))?;
    assert_error(checkpoints.wait(), &["recursion limit"]);
    assert!(file_names(folder.path()).is_empty());
    Ok(())
}
