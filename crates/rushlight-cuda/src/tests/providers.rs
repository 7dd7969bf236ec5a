//! Which kernels attention gets on each GPU, and that they fit it. No GPU is needed.

use rushlight_ir::DType::{BF16, F16, F32};
use rushlight_ir::library::{AttentionProblem, Call, Heads, Library, Location};

use super::attention::BASE;
use super::*;
use crate::kernels::{Gpu, Source};
use crate::launch::{generated, workspace_bytes};
use crate::nvrtc::Nvrtc;
use crate::offline::{H100, Offline};
use crate::target::TARGETS;
use crate::threads::parallel_map;

const RANGED: AttentionProblem = AttentionProblem { causal: false, ranged: true, ..BASE };

fn older_gpus() -> [Gpu; 4] {
    TARGETS.map(|target| target.on(H100).unwrap())
}

/// Both passes, over vectors that lie with positions before heads.
fn passes(problem: AttentionProblem) -> [Action; 2] {
    let place = start_of(Region::Arena(0));
    [Library::Attention(problem), Library::AttentionGrad(problem)].map(|op| {
        Action::from(Call::new(op, |operand| match operand.shape[..] {
            [_, heads, positions, size] => Location::Heads(Heads {
                place,
                batch_stride: positions * heads * size,
                head_stride: size,
                position_stride: heads * size,
            }),
            _ => Location::Dense(place),
        }))
    })
}

/// Fails if cuDNN takes a pass, which would leave a test less to look at than it means to.
fn own_sources(problem: AttentionProblem, gpu: Gpu) -> Vec<Source> {
    let sources = passes(problem).map(|pass| generated(&pass, &Offline(gpu)).unwrap());
    assert!(sources.iter().all(|pass| !pass.is_empty()), "{problem} on {gpu:?}");
    sources.concat()
}

/// cuDNN's passes have no kernels of ours.
fn names(problem: AttentionProblem, gpu: Gpu) -> String {
    let sources = passes(problem).map(|pass| generated(&pass, &Offline(gpu)).unwrap()).concat();
    Vec::from_iter(sources.iter().map(|it| it.name.replace("attention_", ""))).join(" ")
}

#[test]
fn each_pass_gets_the_fastest_kernels_that_can_run_it() {
    let dropping = AttentionProblem { dropout_bits: 0.1f32.to_bits(), ..BASE };
    for (problem, expected) in [
        (BASE, "hopper_dq hopper_dk_dv"),
        (AttentionProblem { has_sinks: true, ..BASE }, "hopper_output hopper_dq hopper_dk_dv"),
        (AttentionProblem { head_size: 32, ..BASE }, "dq dk_dv"),
        (AttentionProblem { head_size: 256, ..BASE }, ""),
        (
            AttentionProblem { head_size: 256, queries: 1 << 15, keys: 1 << 15, ..BASE },
            "hopper_dq hopper_dk hopper_dv",
        ),
        (AttentionProblem { queries: 1, causal: false, ..BASE }, "output dq dk_dv"),
        (AttentionProblem { heads: 6, head_size: 32, ..RANGED }, "output dq seers dk_dv parts"),
        (
            AttentionProblem { heads: 6, queries: 900, keys: 900, dtype: F16, ..RANGED },
            "schedule hopper_output schedule hopper_dq hopper_dk_dv parts",
        ),
        (dropping, ""),
        (
            AttentionProblem { queries: 1 << 15, keys: 1 << 15, ..dropping },
            "hopper_output hopper_dq hopper_dk_dv",
        ),
    ] {
        assert_eq!(names(problem, H100), expected, "{problem}");
    }
    for gpu in older_gpus() {
        assert_eq!(names(AttentionProblem { dtype: F16, ..dropping }, gpu), "output dq dk_dv");
    }
}

#[test]
fn what_no_kernel_can_do_is_declined_with_a_reason() {
    let (turing, volta) = (older_gpus()[0], Gpu { compute_capability: (7, 0), ..H100 });
    for (problem, gpu, part) in [
        (AttentionProblem { dtype: F32, ..BASE }, H100, "f32"),
        (AttentionProblem { head_size: 36, ..BASE }, H100, "36"),
        (AttentionProblem { head_size: 264, ..BASE }, H100, "264"),
        (AttentionProblem { keys: 1 << 31, ..BASE }, H100, "too many"),
        (AttentionProblem { dtype: BF16, ..BASE }, turing, "needs f16"),
        (AttentionProblem { dtype: F16, ..BASE }, volta, "7.5"),
    ] {
        let reason = Offline(gpu).decline_attention(&problem);
        assert!(reason.is_some_and(|reason| reason.contains(part)), "{problem}");
    }
}

#[test]
fn every_head_size_fits_every_gpus_shared_memory() {
    for gpu in older_gpus().into_iter().chain([H100]) {
        for head_size in (8..=256).step_by(8).chain([384, 512]) {
            for source in own_sources(AttentionProblem { head_size, dtype: F16, ..RANGED }, gpu) {
                let bytes = source.shared_bytes as usize;
                assert!(bytes <= gpu.max_shared_bytes, "{} of {head_size} on {gpu:?}", source.name);
            }
        }
    }
}

#[test]
fn a_new_length_needs_no_new_kernel_and_no_memory_for_scores() {
    let of_length = |length| AttentionProblem { queries: length, keys: length, ..RANGED };
    for gpu in [H100, older_gpus()[3]] {
        let code = |length| {
            Vec::from_iter(own_sources(of_length(length), gpu).into_iter().map(|it| it.code))
        };
        assert!(code(1000) == code(70_001));
        let [forward, gradient] = passes(of_length(1 << 16))
            .map(|pass| workspace_bytes(&pass, &Offline(gpu), None).unwrap());
        // A little over two numbers for each query of each head, and for each query and each key.
        let pairs = (BASE.batch * 9) << 16;
        assert!(forward <= pairs && gradient <= (BASE.heads + 2) * pairs, "{forward} {gradient}");
    }
}

#[test]
fn the_kernels_compile_for_the_oldest_and_the_newest_gpus() {
    let Some(nvrtc) = or_skip("nvrtc", Nvrtc::newest()) else { return };
    let [turing, .., ada] = older_gpus();
    let newest =
        if nvrtc.version >= (12, 8) { Gpu { compute_capability: (12, 0), ..ada } } else { ada };
    let every_option = AttentionProblem {
        heads: 4,
        head_size: 40,
        dtype: F16,
        capped: true,
        has_sinks: true,
        dropout_bits: 0.1f32.to_bits(),
        ..RANGED
    };
    for (problem, gpu) in [
        (every_option, turing),
        (AttentionProblem { head_size: 256, ..BASE }, newest),
        (every_option, H100),
        (AttentionProblem { head_size: 512, ..every_option }, H100),
        (AttentionProblem { head_size: 200, ..RANGED }, H100),
    ] {
        parallel_map(&own_sources(problem, gpu), |source| {
            match nvrtc.compile(&source.code, gpu.compute_capability) {
                Ok(cubin) => assert!(cubin.starts_with(b"\x7fELF"), "{}", source.name),
                Err(error) => panic!("{}: {error}", source.name),
            }
        });
    }
}
