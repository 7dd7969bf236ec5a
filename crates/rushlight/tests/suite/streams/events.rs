use std::thread;
use std::time::Duration;

use rushlight::prelude::*;
use rushlight::testing::{self, scripted_clock};
use rushlight::{ErrorKind, Event, Stream, TimedEvent};

use super::{is_cuda, plans_run, slow_ones};
use crate::support::*;

fn recorded(stream: &Stream) -> TimedEvent {
    let mut event = TimedEvent::new();
    event.record(stream).unwrap();
    event
}

#[test]
fn an_event_submits_the_lazy_work_before_it() {
    on_every_device(|device| {
        let total = Variable::new(&floats(&[1.0], [1], device)).unwrap();
        total.assign(&(total.tensor() + 1.0));
        let x = floats(&[1.0, 2.0], [2], device);
        let (held, detached) = (&x * 3.0, (&x + 5.0).detach());
        drop(x.exp());
        let mut event = Event::new();
        event.record(&Stream::main(device)).unwrap();
        assert_eq!(plans_run(device), 1);
        event.record(&Stream::main(device)).unwrap();
        assert_exact(&held, &[3.0, 6.0]);
        assert_exact(&detached, &[6.0, 7.0]);
        assert_exact(&total.tensor(), &[2.0]);
        assert_eq!(plans_run(device), 1);
    });
}

#[test]
fn an_event_leaves_the_work_of_other_devices_for_theirs() {
    let (first, second) = (testing::oracle(), testing::oracle());
    let _held = floats(&[1.0], [1], &second) + 1.0;
    recorded(&Stream::main(&first));
    assert_eq!([&first, &second].map(plans_run), [0, 0]);
    recorded(&Stream::main(&second));
    assert_eq!([&first, &second].map(plans_run), [0, 1]);
}

#[test]
fn an_event_between_forward_and_backward_keeps_the_gradient() {
    on_every_device(|device| {
        let weight = parameter(&[1.0, 2.0], [2], device);
        let gradient = device.step(|| {
            let loss = (weight.tensor() * 2.0).square().sum();
            recorded(&Stream::main(device));
            loss.backward().get(&weight).cloned()
        });
        assert_exact(&gradient.unwrap().unwrap(), &[8.0, 16.0]);
    });
}

#[test]
fn events_are_recorded_again_and_move_between_threads() {
    on_every_device(|device| {
        let stream = Stream::new("side", device).unwrap();
        let mut event = Event::new();
        assert!(event.is_complete() && event.cuda_handle().is_none());
        event.synchronize().unwrap();
        stream.wait(&event).unwrap();
        for _ in 0..3 {
            stream.step(|| slow_ones(device).sum()).unwrap();
            event.record(&stream).unwrap();
            let waiter = thread::spawn(move || event.synchronize().map(|()| event));
            event = waiter.join().unwrap().unwrap();
            assert!(event.is_complete());
        }
        assert_eq!(event.cuda_handle().is_some(), is_cuda(device));
    });
}

#[test]
fn timed_events_measure_the_work_between_them() {
    on_every_device(|device| {
        let stream = Stream::main(device);
        let start = recorded(&stream);
        let _held = slow_ones(device);
        let end = recorded(&stream);
        end.synchronize().unwrap();
        if !rushlight::profile::Timer::new(&stream).is_available() {
            assert_eq!(end.duration_since(&start).unwrap_err().kind(), ErrorKind::Unsupported);
            return;
        }
        assert!(end.duration_since(&start).unwrap() > Duration::ZERO);
        assert_eq!(end.duration_since(&end).unwrap(), Duration::ZERO);
        assert!(start.duration_since(&end).unwrap_err().to_string().contains("reversed"));
    });
}

#[test]
fn a_duration_that_cannot_be_had_says_why() {
    let ((device, clock), other) = (scripted_clock(Some(1.0)), testing::oracle());
    let why = |start: &TimedEvent, end: &TimedEvent, cause: &str| {
        let error = end.duration_since(start).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    };
    let [start, end] = [(); 2].map(|()| recorded(&Stream::main(&device)));
    why(&TimedEvent::new(), &end, "start was never recorded");
    why(&start, &TimedEvent::new(), "end was never recorded");
    why(&start, &recorded(&Stream::main(&other)), "different devices");
    why(&start, &end, "start is unfinished");
    clock.reach(&[100]);
    why(&start, &end, "end is unfinished");
    clock.reach(&[350]);
    why(&end, &start, "reversed");
    assert_eq!(end.duration_since(&start).unwrap(), Duration::from_nanos(250));
}
