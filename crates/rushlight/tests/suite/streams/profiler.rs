use rushlight::prelude::*;
use rushlight::profile::{Profile, Profiler, Timer};
use rushlight::{ErrorKind, Stream, testing};
use serde_json::Value;

const STEPS: usize = 4;

#[derive(Module)]
struct Net {
    blocks: Vec<Block>,
}

#[derive(Module)]
struct Block {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

fn timed_devices() -> impl Iterator<Item = Device> {
    testing::devices().into_iter().filter(|device| {
        println!("on {device}");
        Timer::new(&Stream::main(device)).is_available() && device.info().id() != "oracle"
    })
}

/// The bits of each loss, and the profile of all steps but the first.
fn train(device: &Device, profiled: bool) -> rushlight::Result<(Vec<u32>, Option<Profile>)> {
    device.seed(5);
    let block = |_| {
        let (up, down) = (Linear::new(16, 64, device)?, Linear::new(64, 16, device)?);
        Ok(Block { norm: LayerNorm::new(16, device)?, up, down })
    };
    let net = Net { blocks: (0..2).map(block).collect::<rushlight::Result<_>>()? };
    let mut optimizer = AdamW::new(&net)?.lr(0.01);
    let copies = Stream::new("batches", device)?;
    let (mut losses, mut profiler) = (Vec::new(), None);
    for step in 0..=STEPS {
        let values = (0..32 * 16).map(|index| ((index * 7 + step) % 11) as f32).collect();
        let batch = Tensor::from_vec(values, [32, 16], device);
        copies.upload(&batch)?;
        let loss = device.step(|| {
            let output = net.blocks.iter().fold(batch, |x, Block { norm, up, down }| {
                down.forward(&up.forward(&norm.forward(&x)).gelu()) + x
            });
            let loss = output.square().mean();
            optimizer.step(loss.backward());
            loss
        })?;
        losses.push(loss.item::<f32>()?.to_bits());
        if profiled && step == 0 {
            profiler = Some(Profiler::start(device)?.modules(&net)?);
        }
    }
    Ok((losses, profiler.map(Profiler::finish).transpose()?))
}

fn trace_events(profile: &Profile) -> Vec<Value> {
    let mut text = Vec::new();
    profile.write_trace(&mut text).unwrap();
    let trace: Value = serde_json::from_slice(&text).unwrap();
    trace["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn profiling_changes_no_bit_and_no_plan() {
    for device in timed_devices() {
        let plain = train(&device, false).unwrap().0;
        let misses = device.stats().plan_misses();
        assert_eq!(train(&device, true).unwrap().0, plain);
        assert_eq!(device.stats().plan_misses(), misses);
    }
}

#[test]
fn the_trace_has_one_complete_event_for_each_kernel_in_the_lane_of_its_stream() {
    for device in timed_devices() {
        let profile = train(&device, true).unwrap().1.unwrap();
        let events = trace_events(&profile);
        let in_lane = |name: &str, category: &str| {
            let lane = events.iter().find(|event| event["args"]["name"] == name).unwrap();
            let fits = |event: &&Value| event["tid"] == lane["tid"] && event["cat"] == category;
            events.iter().filter(fits).collect::<Vec<_>>()
        };
        let kernels = in_lane("stream: main", "kernel");
        assert_eq!(kernels.len(), STEPS * testing::last_plan(&device).steps);
        assert!(kernels.iter().all(|kernel| kernel["ph"] == "X"));
        assert_eq!(in_lane("stream: batches", "copy").len(), STEPS);
        let recordings = in_lane("host", "host").into_iter().filter(|e| e["name"] == "record");
        assert_eq!((recordings.count(), profile.steps()), (STEPS, STEPS));

        let number = |event: &Value, key: &str| event[key].as_f64().unwrap();
        for pair in kernels.windows(2) {
            let end = number(pair[0], "ts") + number(pair[0], "dur");
            assert!(end <= number(pair[1], "ts") + 1e-3, "{pair:?} overlap");
        }
        let total: f64 = kernels.iter().map(|kernel| number(kernel, "dur")).sum();
        assert!(total > 0.0 && (total - profile.kernel_time().as_secs_f64() * 1e6).abs() < 0.01);
    }
}

#[test]
fn kernels_are_named_and_attributed_forward_and_backward() {
    let events = trace_events(&train(&Device::cpu().unwrap(), true).unwrap().1.unwrap());
    for (name, pass, module) in [
        ("layer_norm", "forward", "blocks.0.norm"),
        ("matmul + bias [f32 32x16 * 16x64", "forward", "blocks.1.up"),
        ("gelu", "forward", "blocks.1"),
        ("gelu grad", "backward", "blocks.0"),
        ("matmul [f32 16x32", "backward", "blocks.0.down"),
        ("layer_norm grad", "backward", "blocks.1.norm"),
        ("adam", "update", ""),
    ] {
        let fits = |event: &Value| {
            event["name"].as_str().unwrap().contains(name)
                && event["args"]["pass"] == pass
                && event["args"]["module"] == module
        };
        assert!(events.iter().any(fits), "no {name} in {module}: {:#}", Value::from(events));
    }
}

#[test]
fn the_table_reports_modules_plans_and_memory() {
    let text = train(&Device::cpu().unwrap(), true).unwrap().1.unwrap().to_string();
    for part in [
        "Profile of 4 steps on cpu",
        "4 hits, 0 misses",
        "forward   blocks.*.up",
        "backward  blocks.*.down",
        "8192 bytes      2  from gelu [2048] in blocks.*",
    ] {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}

#[test]
fn a_device_has_one_profiler_at_a_time() {
    let device = Device::cpu().unwrap();
    let first = Profiler::start(&device).unwrap();
    assert_eq!(Profiler::start(&device).unwrap_err().kind(), ErrorKind::Invalid);
    drop(first);
    let profile = Profiler::start(&device).unwrap().finish().unwrap();
    assert!(profile.to_string().contains("0 kernels") && trace_events(&profile).len() == 2);
}
