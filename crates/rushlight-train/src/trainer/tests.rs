use std::fs;

use rushlight_models::testing::save_tiny_gpt2;
use serde_json::json;

use super::*;

/// 98 tokens with the end token, which make 12 windows of 8 and one of a single token.
const TEXT: &str = "abcdefgh-abcdefgh-abcdefgh-ijklmnop-ijklmnop-ijklmnop-qrstuvwx-qrstuvwx-qrstuvwx-yz012345-6789ABC";

struct Finished {
    metrics: Vec<Metrics>,
    weights: Vec<f32>,
    /// How many had been compiled when the first step and the last ended.
    plans: [u64; 2],
}

fn run(adjust: impl FnOnce(&mut TrainSettings)) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    let [model, data, out] = ["model", "data.txt", "run"].map(|name| folder.path().join(name));
    save_tiny_gpt2(&model, json!({"n_positions": 96}));
    fs::write(&data, TEXT).unwrap();
    let mut settings = TrainSettings::new(data, out);
    (settings.shaping.seq, settings.conditions.batch, settings.shaping.lr) =
        (Some(8), Some(4), Some(1e-2));
    (settings.conditions.epochs, settings.val_fraction) = (Some(2), Some(0.0));
    adjust(&mut settings);

    let device = Device::cpu().unwrap();
    let (mut all, mut plans) = (Vec::new(), [0; 2]);
    let ended = train(&ModelFiles::folder(model).unwrap(), &settings, &device, |event| {
        if let Event::Step { metrics, .. } = event {
            all.push(metrics.clone());
            plans[usize::from(all.len() > 1)..].fill(device.stats().plan_misses());
        }
    });
    let Ended::Finished(trained) = ended.unwrap() else { panic!("interrupted") };
    let parameters = trained.model.named_parameters().unwrap();
    let weights = parameters.iter().flat_map(|(_, parameter)| parameter.tensor().to_vec().unwrap());
    Finished { metrics: all, weights: weights.collect(), plans }
}

#[test]
fn accumulation_equals_one_large_batch_however_the_scored_tokens_fall() {
    // The shuffle puts the short window among full ones, and an epoch ends with a batch that is all filler.
    let [whole, halves, rows] = [(4, 1), (2, 2), (1, 4)].map(|(batch, accumulate)| {
        run(|settings| {
            (settings.conditions.batch, settings.conditions.accumulate, settings.shaping.dropout) =
                (Some(batch), Some(accumulate), Some(0.0))
        })
    });
    for parts in [halves, rows] {
        assert_eq!(parts.metrics.len(), 8);
        for (part, whole) in parts.metrics.iter().zip(&whole.metrics) {
            assert!((part.loss - whole.loss).abs() < 1e-4, "{part:?} {whole:?}");
            assert!((part.grad_norm / whole.grad_norm - 1.0).abs() < 1e-4, "{part:?} {whole:?}");
        }
    }
}

#[test]
fn short_batches_and_new_rates_need_no_new_plan() {
    for accumulate in [1, 3] {
        let plans = |steps| {
            run(|settings| {
                settings.conditions.epochs = None;
                (settings.conditions.steps, settings.conditions.accumulate) =
                    (Some(steps), Some(accumulate))
            })
            .plans[1]
        };
        assert_eq!(plans(9), plans(1), "accumulating {accumulate}");
    }
}

#[test]
fn a_seed_fixes_the_whole_run_and_evaluation_does_not_disturb_it() {
    let weights = |seed, eval_every| {
        run(|settings| {
            (settings.shaping.seed, settings.habits.eval_every, settings.shaping.from_scratch) =
                (Some(seed), eval_every, true);
            settings.val_fraction = None;
            settings.habits.select = Some(crate::Select::Last);
        })
        .weights
    };
    assert!(weights(1, None) == weights(1, Some(1)));
    assert!(weights(1, None) != weights(2, None));
}

#[test]
fn training_lowers_the_validation_loss_which_is_taken_after_each_epoch() {
    for dtype in [DType::F32, DType::BF16] {
        let finished = run(|settings| {
            (settings.conditions.epochs, settings.computing.dtype) = (Some(5), Some(dtype.into()));
            (settings.val_fraction, settings.val_data) = (None, settings.data.first().cloned());
        });
        let evaluated =
            finished.metrics.iter().filter_map(|line| Some((line.step, line.val_loss?)));
        let (steps, losses): (Vec<_>, Vec<_>) = evaluated.unzip();
        assert_eq!(steps, [4, 8, 12, 16, 20]);
        assert!(losses[4] < losses[0] - 0.3, "{losses:?}");
    }
}

/// Has the run train on 40 completions of many lengths.
fn on_uneven_rows(settings: &mut TrainSettings) {
    let row = |row: usize| {
        let (prompt, completion) =
            (&TEXT[row..][..2 + row * 7 % 13], &TEXT[40..][..1 + row * 5 % 14]);
        json!({"prompt": prompt, "completion": completion}).to_string() + "\n"
    };
    let data = &mut settings.data[0];
    data.set_extension("jsonl");
    fs::write(data, String::from_iter((0..40).map(row))).unwrap();
    (settings.shaping.seq, settings.shaping.dropout) = (None, Some(0.0));
}

#[test]
fn uneven_rows_give_the_same_losses_however_they_are_split_into_passes() {
    let [whole, halves, rows] = [(6, 1), (3, 2), (1, 6)].map(|(batch, accumulate)| {
        run(|settings| {
            on_uneven_rows(settings);
            (settings.conditions.batch, settings.conditions.accumulate) =
                (Some(batch), Some(accumulate));
        })
    });
    for parts in [halves, rows] {
        assert_eq!(parts.metrics.len(), 14);
        for (part, whole) in parts.metrics.iter().zip(&whole.metrics) {
            assert!((part.loss - whole.loss).abs() < 1e-4, "{part:?} {whole:?}");
            assert!((part.grad_norm / whole.grad_norm - 1.0).abs() < 1e-4, "{part:?} {whole:?}");
        }
    }
}

#[test]
fn nothing_is_compiled_after_the_first_step_on_uneven_rows() {
    for (lora, accumulate) in [(None, 1), (None, 3), (Some(2), 1)] {
        let finished = run(|settings| {
            on_uneven_rows(settings);
            (settings.fitting.lora, settings.conditions.accumulate, settings.shaping.dropout) =
                (lora, Some(accumulate), None);
            settings.val_fraction = Some(0.2);
        });
        let [first, last] = finished.plans;
        assert!(first == last && last < 25, "{first} plans and then {last}");
    }
}

#[test]
fn an_interrupt_between_two_answers_saves_the_step_and_a_resume_grades_it() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu().unwrap());
    let [model, data, out] = ["model", "data.csv", "run"].map(|name| folder.path().join(name));
    save_tiny_gpt2(&model, json!({}));
    fs::write(&data, "prompt,completion\na,1\nb,2\nc,3\n").unwrap();
    let (model, mut settings) =
        (ModelFiles::folder(model).unwrap(), TrainSettings::new(&data, out));
    (settings.val_data, settings.reading.task) = (Some(data), Some(Task::Completion));
    (settings.grading.grader, settings.sampling.max_tokens) = (Some(crate::Grader::Exact), Some(2));
    (settings.conditions.steps, settings.resume) = (Some(1), true);

    // The loss takes all rows in one pass, so only an answer is reported alone.
    let (mut is_training, mut answers) = (false, 0);
    let ended = train(&model, &settings, &device, |event| match event {
        Event::Baseline { .. } => is_training = true,
        Event::Evaluating { done: 1 | 2, .. } if is_training => {
            answers += 1;
            settings.interrupt.store(true, std::sync::atomic::Ordering::Relaxed);
        }
        _ => {}
    });
    assert!(matches!(ended, Ok(Ended::Interrupted { step: 1 })) && answers == 1);

    settings.interrupt = Default::default();
    let ended = train(&model, &settings, &device, |_| {}).unwrap();
    let Ended::Finished(trained) = ended else { panic!("interrupted") };
    assert!(trained.last.measures().map(|(name, _)| name).eq(["grade", "cut_off"]));
}

#[test]
fn settings_that_would_not_reach_a_given_objective_are_refused() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu().unwrap());
    let [model, data, out] = ["model", "data.csv", "run"].map(|name| folder.path().join(name));
    save_tiny_gpt2(&model, json!({}));
    fs::write(&data, "chosen,rejected\na b,a c\nd e,d f\n").unwrap();
    let model = ModelFiles::folder(model).unwrap();
    let run = |adjust: fn(&mut TrainSettings)| {
        let mut settings = TrainSettings::new(&data, &out);
        (settings.conditions.steps, settings.val_fraction) = (Some(1), Some(0.0));
        settings.resume = true;
        adjust(&mut settings);
        let objective = crate::objectives::Dpo::new(0.5);
        train_with(objective, Some(&model), &settings, &device, |_| {}).map(drop)
    };
    for (flag, ended) in [
        ("--beta", run(|it| it.guidance.beta = Some(0.1))),
        ("--teacher", run(|it| it.guidance.teacher = Some("other".into()))),
        ("--teacher-bits", run(|it| it.guidance.teacher_bits = Some(crate::Bits::Four))),
        ("--generations", run(|it| it.shaping.generations = Some(4))),
    ] {
        let error = ended.unwrap_err().to_string();
        assert!(error.contains(&format!("{flag} would be ignored")), "{error}");
    }
    run(|_| {}).unwrap();
    assert_eq!(StoredRun::of_model(&out).unwrap().unwrap().guidance().beta, Some(0.5));
    run(|it| it.guidance.beta = Some(0.5)).unwrap();
}
