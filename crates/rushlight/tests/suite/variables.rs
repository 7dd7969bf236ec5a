//! Tensors never change, whatever happens to the variables that they came from.

use rushlight::DType::F32;
use rushlight::prelude::*;
use rushlight::testing::oracle;

use crate::support::*;

fn variable(values: &[f32], shape: impl AsRef<[usize]>, device: &Device) -> Variable {
    Variable::new(&floats(values, shape, device)).unwrap()
}

#[test]
fn every_version_that_is_held_keeps_its_value() {
    on_every_device(|device| {
        let total = variable(&[1., 2.], [2], device);
        let mut held = Vec::new();
        for round in 0..6 {
            held.push([
                total.tensor(),
                total.tensor().detach(),
                total.tensor().reshape([2, 1]) * 1.0,
            ]);
            total.assign(&(total.tensor() + 10.0));
            if round % 3 != 1 {
                device.flush().unwrap();
            }
        }
        for (round, versions) in held.iter().enumerate() {
            let added = 10. * round as f32;
            versions.iter().for_each(|version| assert_exact(version, &[1. + added, 2. + added]));
        }
    });
}

#[test]
fn a_step_can_return_the_values_before_and_after() {
    on_every_device(|device| {
        let total = variable(&[1.], [1], device);
        let step = || {
            let before = total.tensor();
            total.assign(&(&before * 2.0));
            (before, total.tensor())
        };
        let results = [(); 3].map(|()| device.step(step).unwrap());
        for ((before, after), expected) in results.iter().zip([1., 2., 4.]) {
            assert_exact(before, &[expected]);
            assert_exact(after, &[2. * expected]);
        }
    });
}

#[test]
fn variables_can_swap_share_and_keep_their_values() {
    on_every_device(|device| {
        let all @ [a, b, c, d] =
            &[1., 2., 3., 4.].map(|value| variable(&[value; 70], [70], device));
        let step = || {
            let (old_a, old_b) = (a.tensor(), b.tensor());
            a.assign(&old_b);
            b.assign(&old_a);
            c.assign(&old_a);
            d.assign(&d.tensor());
        };
        for expected in [[2., 1., 1., 4.], [1., 2., 2., 4.], [2., 1., 1., 4.]] {
            device.step(step).unwrap();
            all.iter()
                .zip(expected)
                .for_each(|(each, expected)| assert_all(&each.tensor(), expected, 0.));
        }
    });
}

#[test]
fn a_variable_can_take_a_rearrangement_of_itself() {
    type Update = (&'static str, fn(Tensor) -> Tensor);
    let updates: [Update; 7] = [
        ("transposed", |x| x.t()),
        ("plus its transpose", |x| x.t() + x),
        ("less its first row", |x| &x - &x.split(&[1, 95], 0)[0]),
        ("less its column sums", |x| &x - x.sum_dim(0, true)),
        ("rolled", |x| Tensor::cat(&[&x.split(&[5, 91], 0)[1], &x.split(&[5, 91], 0)[0]], 0)),
        ("reversed", |x| x.index_select(0, &(-Tensor::arange(96, x.device()) + 95))),
        ("plus its square", |x| x.matmul(&x) + x),
    ];
    let start = |device: &Device| (Tensor::rand([96, 96], device) * 5.0).floor();
    on_every_device(|device| {
        for (name, update) in updates {
            let matrix = Variable::new(&start(device)).unwrap();
            let expected = Values::read(&update(matrix.tensor().to_device(&oracle()).unwrap()));
            device.step(|| matrix.assign(&update(matrix.tensor()))).unwrap();
            let difference =
                Values::read(&matrix.tensor()).difference(&expected, Tolerance::Absolute(0.));
            assert_eq!(difference, None, "{name}");
        }
    });
}

#[test]
fn a_first_value_is_that_of_the_moment_of_creation() {
    on_every_device(|device| {
        let source = Variable::new(&Tensor::full([2], 1.0, F32, device)).unwrap();
        let early = Variable::new(&(source.tensor() * 2.0)).unwrap();
        source.assign(&Tensor::full([2], 5.0, F32, device));
        let late = Variable::new(&source.tensor()).unwrap();
        device.step(|| source.assign(&Tensor::zeros([2], F32, device))).unwrap();
        assert_exact(&late.tensor(), &[5., 5.]);
        assert_exact(&early.tensor(), &[2., 2.]);
        assert_exact(&source.tensor(), &[0., 0.]);
    });
}

#[test]
fn loading_and_replacing_spare_held_tensors() {
    on_every_device(|device| {
        let value = Variable::new(&Tensor::ones([2], F32, device)).unwrap();
        let first = value.tensor();
        value.load(&floats(&[2., 3.], [2], device)).unwrap();
        let reading = value.tensor().read().unwrap();
        value.load(&floats(&[4., 5.], [2], device)).unwrap();
        let doubled = value.tensor() * 2.0;
        value.replace(&floats(&[6., 7., 8.], [3], device)).unwrap();
        device.step(|| value.assign(&(value.tensor() + 1.0))).unwrap();
        assert_exact(&first, &[1., 1.]);
        assert_eq!(reading.to_vec::<f32>().unwrap(), [2., 3.]);
        assert_exact(&doubled, &[8., 10.]);
        assert_exact(&value.tensor(), &[7., 8., 9.]);
    });
}

#[test]
fn a_read_that_was_started_is_not_overtaken_by_later_steps() {
    on_every_device(|device| {
        let count = variable(&[0.], [], device);
        let mut readings = Vec::new();
        for _ in 0..20 {
            device.step(|| count.assign(&(count.tensor() + 1.0))).unwrap();
            readings.push(count.tensor().read().unwrap());
        }
        for (step, reading) in readings.into_iter().enumerate().rev() {
            assert_eq!(reading.item::<f32>().unwrap(), step as f32 + 1.);
        }
    });
}

#[test]
fn a_cache_fills_position_by_position() {
    on_every_device(|device| {
        let cache = Variable::new(&Tensor::zeros([2, 4], F32, device)).unwrap();
        for position in 0..3 {
            let entry = floats(&[position as f32 + 1., 10.], [2, 1], device);
            device
                .step(|| cache.assign(&cache.tensor().slice_scatter(&entry, 1, position)))
                .unwrap();
        }
        assert_exact(&cache.tensor(), &[1., 2., 3., 0., 10., 10., 10., 0.]);
    });
}

#[test]
fn another_thread_never_sees_a_version_change() {
    on_every_device(|device| {
        let count = variable(&[0.; 64], [64], device);
        std::thread::scope(|threads| {
            let writer = threads.spawn(|| {
                for _ in 0..300 {
                    device.step(|| count.assign(&(count.tensor() + 1.0))).unwrap();
                }
            });
            while !writer.is_finished() {
                let version = count.tensor();
                let first = version.to_vec::<f32>().unwrap();
                std::thread::yield_now();
                assert_exact(&version, &first);
            }
        });
        assert_all(&count.tensor(), 300., 0.);
    });
}

#[test]
fn leaving_the_step_out_changes_no_result() {
    on_every_device(|device| {
        let train = |in_steps: bool| {
            device.seed(3);
            let weight = Parameter::new(&Tensor::randn([4, 3], device)).unwrap();
            let update = || {
                let loss =
                    Tensor::randn([5, 4], device).matmul(&weight.tensor()).tanh().square().mean();
                weight.assign(&(weight.tensor() - loss.backward().get(&weight).unwrap()));
            };
            (0..3).for_each(|_| if in_steps { device.step(update).unwrap() } else { update() });
            weight.tensor()
        };
        assert_close(&train(false), &train(true).to_vec().unwrap());
    });
}

#[test]
fn a_repeated_step_is_recorded_once_and_follows_its_variables() {
    on_every_device(|device| {
        let [total, factor] =
            [0.0, 2.0].map(|it| Variable::new(&floats(&[it], [1], device)).unwrap());
        let (mut step, recordings) = (rushlight::RepeatedStep::default(), std::cell::Cell::new(0));
        let mut add = |terms: Tensor| {
            let record = |terms: &Tensor| {
                recordings.set(recordings.get() + 1);
                total.assign(&(total.tensor() + terms.sum() * factor.tensor()));
                total.tensor()
            };
            (step.run(&terms, record).unwrap().item::<f32>().unwrap(), recordings.get())
        };
        let one = |term: f32| floats(&[term], [1], device);
        assert_eq!([add(one(1.0)), add(one(2.0) + 1.0)], [(2.0, 1), (8.0, 1)]);
        factor.assign(&one(10.0));
        assert_eq!(add(one(1.0)), (18.0, 1));
        let _old_value = factor.tensor();
        factor.replace(&one(1.0)).unwrap();
        assert_eq!(add(one(1.0)), (19.0, 2));
        total.replace(&one(100.0)).unwrap();
        assert_eq!(add(one(1.0)), (101.0, 3));
        assert_eq!(add(floats(&[1.0, 2.0], [2], device)), (104.0, 4));
        let held = total.tensor();
        assert_eq!(add(floats(&[3.0, 3.0], [2], device)).0, 110.0);
        assert_exact(&held, &[104.0]);
    });
}
