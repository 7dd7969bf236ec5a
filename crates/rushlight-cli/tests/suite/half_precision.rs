//! `--dtype f16`.

use rushlight::nn::StateDict;
use rushlight::{DType, Device};

use crate::{EVAL, Sandbox, TRAIN};

const F16: &str = "--dtype f16 --dropout 0 --schedule constant --warmup 0 --no-sample";

/// A sandbox whose model has the weight `name` multiplied by `factor`.
fn with_scaled(name: &str, factor: f64) -> Sandbox {
    let (sandbox, device) = (Sandbox::new(), Device::cpu().unwrap());
    let path = sandbox.path("tiny/model.safetensors");
    let mut state = StateDict::read(&path).unwrap();
    let name = state.names().find(|it| it.ends_with(name)).unwrap().to_owned();
    state.insert(&name, &(state.get(&name, &device).unwrap().to(DType::F32) * factor)).unwrap();
    state.save(&path).unwrap();
    sandbox
}

#[test]
fn f16_follows_f32_on_one_rank_and_on_two() {
    let losses = |flags: &str| {
        let sandbox = Sandbox::new();
        let train = TRAIN.replace("--device cpu", flags);
        sandbox.run(&format!("{train} --steps 4 --lr 0.01 --dropout 0 --no-sample")).succeeds();
        let number = |line: &serde_json::Value, key| line[key].as_f64().unwrap();
        Vec::from_iter(
            sandbox
                .metrics()
                .iter()
                .flat_map(|it| ["loss", "grad_norm"].map(|key| number(it, key))),
        )
    };
    let exact = losses("--device cpu");
    for flags in [
        "--device cpu --dtype f16",
        "--device cpu,cpu --dtype f16",
        "--device cpu,cpu --dtype f16 --shard-weights",
    ] {
        let narrow = losses(flags);
        assert!(narrow.len() == 8 && exact.len() == 8 && narrow != exact, "{narrow:?}");
        let is_close = |(narrow, exact): (&f64, &f64)| (narrow / exact - 1.0).abs() < 0.01;
        assert!(narrow.iter().zip(&exact).all(is_close), "{narrow:?} and {exact:?}");
    }
}

#[test]
fn an_overflowing_step_only_lowers_the_scale_which_a_resume_keeps() {
    let [whole, parts] = [(); 2].map(|()| with_scaled("ln_f.weight", 20.0));
    let train = format!("{TRAIN} {F16} --eval-every 4");
    whole.run(&format!("{train} --steps 24")).succeeds();
    let skipped = Vec::from_iter(whole.metrics().iter().map(|line| line["skipped"] == true));
    assert!(skipped[0] && !skipped[23], "{skipped:?}");
    parts.run(&format!("{train} --steps 20")).succeeds();
    parts.run(&format!("{train} --steps 24 --resume")).succeeds();
    assert!(whole.result() == parts.result());
    parts.run(&format!("{TRAIN} --steps 25 --dtype f32 --resume --no-sample")).succeeds();
}

#[test]
fn an_overflow_in_the_forward_pass_says_what_to_do() {
    let sandbox = with_scaled("c_fc.weight", 1e7);
    sandbox.run(&format!("{TRAIN} {F16} --steps 2")).fails(&["step 1", "65,504", "--dtype f32"]);
    sandbox.run(&format!("{EVAL} --dtype f16")).fails(&["65,504"]);
    let generate = "generate --model tiny --prompt the --device cpu --dtype f16";
    sandbox.run(generate).fails(&["finite"]);
    sandbox
        .run(&format!("{TRAIN} --steps 2 --dropout 0 --dtype f32 --resume --no-sample"))
        .succeeds();
}
