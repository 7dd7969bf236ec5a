//! Streams, with one of them held up for as long as a test likes.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rushlight_ir::streams::Streams;

use super::*;
use crate::driver::call;
use crate::memory::Allocation;

const BYTES: usize = 1 << 16;

/// Holds up the selected stream until the sender is dropped.
fn hold(device: &Device) -> Sender<()> {
    unsafe extern "C" fn block(receiver: *mut c_void) {
        // SAFETY: the driver calls this once, with the box from below.
        let receiver = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) };
        // Another test may wait for the whole GPU under a lock of the driver's that this one needs.
        let _ = receiver.recv_timeout(Duration::from_secs(5));
    }
    let (sender, receiver) = channel();
    let (stream, receiver) = (device.queue().unwrap().stream(), Box::into_raw(Box::new(receiver)));
    // SAFETY: the stream is live, and `block` takes the box.
    unsafe { call!(cuLaunchHostFunc(stream.raw(), Some(block), receiver.cast())) }.unwrap();
    sender
}

fn address(device: &Device, buffer: &Buffer) -> u64 {
    Allocation::of(buffer, BYTES, device.queue().unwrap()).unwrap().address
}

/// The copy bypasses the tracking of buffers, so only the event can order it.
#[test]
fn an_event_alone_holds_a_consumer_back_and_not_the_host() {
    let Some(device) = gpu() else { return };
    let (data, copy) = (upload(&device, &[1; BYTES]), upload(&device, &[0; BYTES]));
    let (consumer, gate) = (device.create().unwrap(), hold(&device));
    device.upload(&data, 0, &[2; BYTES]).unwrap();
    let produced = device.mark(false).unwrap();

    device.select(Some(&consumer));
    assert!(device.wait_for(&*produced).unwrap());
    let stream = device.queue().unwrap().stream();
    // SAFETY: both buffers outlive the wait below.
    unsafe { stream.copy(address(&device, &data), address(&device, &copy), BYTES) }.unwrap();
    let consumed = device.mark(true).unwrap();
    assert!(!produced.is_reached() && !consumed.is_reached());
    drop(gate);
    consumed.wait().unwrap();
    assert_eq!(download(&device, &copy, BYTES), [2; BYTES]);
}

#[test]
fn memory_that_a_held_stream_will_read_is_neither_reused_nor_overwritten() {
    let Some(device) = gpu() else { return };
    let side = device.create().unwrap();
    let sources = [upload(&device, &[1; BYTES]), upload(&device, &[2; BYTES])];
    let copies = [(); 2].map(|()| upload(&device, &[0; BYTES]));
    device.select(Some(&side));
    let (stream, gate) = (device.queue().unwrap().stream(), hold(&device));
    let copy_all = |from: &[u64], to: &[u64]| {
        for (&from, &to) in from.iter().zip(to) {
            // SAFETY: lending keeps the buffers until the copy has run.
            unsafe { stream.copy(from, to, BYTES) }.unwrap();
        }
    };
    device.lend(&sources, &copies, Box::new(copy_all)).unwrap();

    device.select(None);
    let [freed, overwritten] = sources;
    drop(freed);
    let _newcomers = [(); 4].map(|()| upload(&device, &[9; BYTES]));
    device.mark(false).unwrap().wait().unwrap();
    device.upload(&overwritten, 0, &[9; BYTES]).unwrap();
    assert!(!device.mark(false).unwrap().is_reached());
    drop(gate);
    assert_eq!(copies.map(|copy| download(&device, &copy, BYTES)), [[1; BYTES], [2; BYTES]]);
}

#[test]
fn an_upload_passes_the_main_stream() {
    let Some(device) = gpu() else { return };
    let (side, gate) = (device.create().unwrap(), hold(&device));
    let computed = device.mark(false).unwrap();
    device.select(Some(&side));
    let batch = upload(&device, &[3; BYTES]);
    device.mark(false).unwrap().wait().unwrap();
    assert!(!computed.is_reached());
    drop(gate);
    device.select(None);
    assert_eq!(download(&device, &batch, BYTES), [3; BYTES]);
}
