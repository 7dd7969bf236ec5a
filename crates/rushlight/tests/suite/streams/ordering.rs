use std::thread;

use rushlight::prelude::*;
use rushlight::{ErrorKind, Event, Stream, testing};

use super::{is_cuda, plans_run, slow_ones};
use crate::support::*;

fn streams(device: &Device) -> [Stream; 2] {
    ["producer", "consumer"].map(|name| Stream::new(name, device).unwrap())
}

#[test]
fn a_consumer_stream_reads_the_right_data_behind_an_event() {
    on_every_device(|device| {
        let [producer, consumer] = streams(device);
        let (mut produced, mut passed) = (Event::new(), Event::new());
        for value in [2.0, 3.0, 4.0] {
            let data = producer.step(|| slow_ones(device) * value).unwrap();
            produced.record(&producer).unwrap();
            consumer.wait(&produced).unwrap();
            passed.record(&consumer).unwrap();
            let sum = consumer.step(|| data.narrow(0, 0, 2).narrow(1, 0, 2).sum()).unwrap();
            passed.synchronize().unwrap();
            assert!(produced.is_complete());
            assert_exact(&sum, &[4.0 * value as f32]);
        }
    });
}

#[test]
fn a_tensor_of_another_stream_is_waited_for_and_outlives_its_handle() {
    on_every_device(|device| {
        let [producer, consumer] = streams(device);
        let round = |value: f64| {
            let data = producer.step(|| slow_ones(device) * value).unwrap();
            let result = consumer.step(|| (slow_ones(device).matmul(&data)).mean()).unwrap();
            let shape = data.shape().to_vec();
            drop(data);
            // Memory that was reused too soon would now get this.
            producer.step(|| Tensor::full(&shape, f64::NAN, DType::F32, device)).unwrap();
            (result, value as f32 * shape[0] as f32)
        };
        for (result, expected) in [1.0, 2.0, 4.0, 8.0].map(round) {
            assert_exact(&result, &[expected]);
        }
    });
}

#[test]
fn a_variable_is_not_overwritten_while_another_stream_reads_it() {
    on_every_device(|device| {
        let [writer, reader] = streams(device);
        let scale = Variable::new(&floats(&[0.0], [1], device)).unwrap();
        let round = |_| {
            writer.step(|| scale.assign(&(scale.tensor() + 1.0))).unwrap();
            reader.step(|| slow_ones(device).mean() * scale.tensor()).unwrap()
        };
        assert_exact(&Tensor::cat(&[(); 4].map(round), 0), &[1.0, 2.0, 3.0, 4.0]);
    });
}

#[test]
fn a_worker_uploads_without_submitting_the_step_that_is_being_recorded() {
    on_every_device(|device| {
        let copies = Stream::new("copies", device).unwrap();
        let total = Variable::new(&floats(&[1.0, 1.0], [2], device)).unwrap();
        let step = device.step(|| {
            total.assign(&(total.tensor() * 2.0));
            let load = || {
                let batch = floats(&[3.0, 4.0], [2], device);
                copies.upload(&batch).map(|()| batch)
            };
            let batch = thread::scope(|scope| scope.spawn(load).join()).unwrap().unwrap();
            assert_eq!((plans_run(device), device.stats().live_bytes() >= 16), (0, true));
            total.assign(&(total.tensor() + batch));
        });
        step.unwrap();
        assert_exact(&total.tensor(), &[5.0, 6.0]);
    });
}

#[test]
fn synchronizing_the_device_ends_all_streams_and_reports_their_faults() {
    on_every_device(|device| {
        let ([side, _], mut event) = (streams(device), Event::new());
        let table = floats(&[1.0, 2.0], [2, 1], device);
        let look_up = || (slow_ones(device).mean() * 7.0).to(DType::I64).embedding(&table);
        let found = side.step(look_up).unwrap();
        event.record(&side).unwrap();
        assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        assert!(event.is_complete());
        assert_eq!(found.to_vec::<f32>().unwrap_err().kind(), ErrorKind::IndexOutOfRange);
    });
}

#[test]
fn a_stream_waits_for_an_event_of_another_device() {
    on_every_device(|device| {
        let mut event = Event::new();
        let _held = slow_ones(device);
        event.record(&Stream::main(device)).unwrap();
        Stream::main(&testing::oracle()).wait(&event).unwrap();
        assert!(event.is_complete());
    });
}

#[test]
fn foreign_cuda_work_gets_handles_and_other_back_ends_refuse_it() {
    on_every_device(|device| {
        let ([side, _], mut seen) = (streams(device), None);
        let input = floats(&[1.0, 2.0], [2], device) * 2.0;
        let outputs =
            side.launch_cuda(&[&input], &[(&[3], DType::I32)], |stream, read, written| {
                seen = Some((stream, read.to_vec(), written.to_vec()));
            });
        if !is_cuda(device) {
            assert_eq!(outputs.unwrap_err().kind(), ErrorKind::Unsupported);
            return assert!(seen.is_none() && side.cuda_handle().is_none());
        }
        let (stream, read, written) = seen.unwrap();
        assert_eq!(Some(stream), side.cuda_handle());
        assert_ne!(Some(stream), Stream::main(device).cuda_handle());
        assert!(matches!((&read[..], &written[..]), (&[a @ 1..=u64::MAX], &[b]) if a != b));
        assert_eq!(outputs.unwrap()[0].to_vec::<i32>().unwrap().len(), 3);
    });
}

#[test]
#[should_panic(expected = "of another device")]
fn a_stream_refuses_a_tensor_of_another_device() {
    let tensor = floats(&[1.0], [1], &testing::oracle());
    Stream::main(&testing::oracle()).upload(&tensor).unwrap();
}
