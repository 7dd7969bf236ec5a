//! The bounded pool of worker threads. Each serves one communicator at a time, and one device for life.

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;

use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A worker that a transport never lets go of counts for good.
const MOST_WORKERS: usize = 256;

type Task = Box<dyn FnOnce() + Send>;

struct Pool {
    busy: usize,
    /// With the id of its device. A worker ends when its sender is dropped.
    idle: Vec<(String, Sender<Task>)>,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { busy: 0, idle: Vec::new() });

/// Runs `task` on a worker of the device with this id.
pub(super) fn lease(device: &str, task: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut pool = lock(&POOL);
    if pool.busy == MOST_WORKERS {
        let message = format!("{MOST_WORKERS} communicators are in use; close some of them");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    if let Some(found) = pool.idle.iter().position(|(id, _)| id == device) {
        pool.idle.swap_remove(found).1.send(Box::new(task)).expect("an idle worker listens");
    } else {
        let room = MOST_WORKERS - pool.busy - 1;
        pool.idle.truncate(room);
        let device = device.to_owned();
        spawn(&format!("rushlight-{device}"), move || serve(&device, Box::new(task)))?;
    }
    pool.busy += 1;
    Ok(())
}

fn serve(device: &str, mut task: Task) {
    loop {
        task();
        let (sender, receiver) = mpsc::channel();
        let mut pool = lock(&POOL);
        pool.busy -= 1;
        pool.idle.push((device.to_owned(), sender));
        drop(pool);
        let Ok(next) = receiver.recv() else { return };
        task = next;
    }
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| {
        Error::new(ErrorKind::Unavailable, format!("a thread did not start: {error}"))
    })
}
