//! The state machine: creation, failure, callbacks and release.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rushlight::comm::{self, Communicator, Handle, Launch, ReduceOp, State};
use rushlight::prelude::*;
use rushlight::testing::{Fault, FaultSite, Faults};
use rushlight::{Error, ErrorKind, Result};

use super::{PATIENCE, cpus, on_devices, on_ranks, options};
use crate::support::{Rng, assert_error};

const SHORT: Duration = Duration::from_millis(100);

fn group(timeouts: &[Duration]) -> Vec<(Communicator, Faults)> {
    let ranks = comm::threads(timeouts.len()).into_iter().zip(timeouts);
    let rank = |(transport, &timeout)| {
        let (faults, options) = (Faults::default(), options().timeout(timeout));
        let device = rushlight::testing::oracle();
        (Communicator::new(faults.wrap(transport), &device, options).unwrap(), faults)
    };
    ranks.map(rank).collect()
}

fn ready_group(size: usize) -> Vec<(Communicator, Faults)> {
    let ranks = group(&vec![PATIENCE; size]);
    ranks.iter().for_each(|(comm, _)| comm.start());
    ranks.iter().for_each(|(comm, _)| comm.wait_until_ready().unwrap());
    ranks
}

fn sum(comm: &Communicator) -> Result<Handle<Tensor>> {
    comm.all_reduce(&Tensor::from_vec(vec![1.0_f32], [], comm.device()), ReduceOp::Sum)
}

fn cause(text: &str) -> Error {
    Error::new(ErrorKind::Invalid, text)
}

#[test]
fn creation_does_not_block_and_a_callback_may_use_the_communicator() {
    let [(first, faults), (second, _)] = &group(&[PATIENCE; 2])[..] else { unreachable!() };
    assert_eq!((first.state(), Vec::from_iter(first.peers())), (State::NotCreated, vec![1]));
    assert_ne!(first.id(), second.id());
    let (told, outcomes) = mpsc::channel();
    for comm in [first, second] {
        let (inner, told) = (comm.clone(), told.clone());
        comm.when_created(move |created| {
            told.send(created.and_then(|()| sum(&inner)?.wait()?.item::<f32>())).unwrap();
        });
    }
    first.start();
    assert_eq!(first.state(), State::Creating);
    assert!(first.health().is_ok() && outcomes.try_recv().is_err());
    second.start();
    assert_eq!([(); 2].map(|()| outcomes.recv().unwrap().unwrap()), [2.0; 2]);
    assert_eq!(first.state(), State::Ready);

    first.when_created(move |created| told.send(created.map(|()| 0.0)).unwrap());
    assert!(outcomes.try_recv().unwrap().is_ok(), "a late callback runs at once");
    thread::scope(|scope| {
        scope.spawn(|| second.close().unwrap());
        first.close().unwrap();
    });
    assert_eq!((first.state(), faults.releases()), (State::Destroyed, 1));
    assert_error(sum(first), &["closed"]);
}

#[test]
fn a_rank_that_never_arrives_is_named_without_anyone_waiting() {
    let ranks = group(&[SHORT * 5, PATIENCE, PATIENCE]);
    let (told, outcome) = mpsc::channel();
    ranks[0].0.when_created(move |created| told.send(created).unwrap());
    ranks[..2].iter().for_each(|(comm, _)| comm.start());
    assert_error(outcome.recv().unwrap(), &["the start-up timed out", "waiting for rank", "2"]);
    assert_eq!(ranks[0].0.state(), State::Failed);
    assert_error(ranks[0].0.health(), &["timed out"]);
    assert_error(ranks[1].0.wait_until_ready(), &["rank 0 gave up", "timed out"]);
}

#[test]
fn a_rank_that_leaves_before_an_all_reduce_fails_the_other() {
    let mut ranks = ready_group(2);
    ranks.pop();
    let error = sum(&ranks[0].0).and_then(Handle::wait).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Communication);
    assert_error::<()>(Err(error), &["all-reduce", "rank 1 has left"]);
}

#[test]
fn an_interrupt_ends_the_wait_for_a_frozen_rank() {
    let ranks = ready_group(3);
    ranks[2].1.inject(FaultSite::Transfer, Fault::Delay(PATIENCE));
    ranks[0].0.set_interrupt(Some(Arc::new(AtomicBool::new(true))));
    let mut sums = Vec::from_iter(ranks.iter().map(|(comm, _)| sum(comm).unwrap()));
    assert_error(sums.remove(0).wait(), &["all-reduce", "interrupted", "waiting for rank 2"]);
    sums.into_iter().for_each(|sum| assert_error(sum.wait(), &["rank 0 gave up"]));
}

#[test]
fn an_interrupted_rank_sits_through_the_slow_gathering_of_state() {
    const ENTRIES: usize = 40;
    let faults = Faults::default();
    let rank = |transport| {
        let device = Device::cpu()?;
        let comm = Communicator::new(transport, &device, options().checked(false))?;
        let count = if comm.rank() == 1 { ENTRIES } else { 0 };
        let counters = Vec::from_iter((0..count as i64).map(rushlight::nn::Counter::new));
        comm.wait_until_ready()?;
        comm.set_interrupt((comm.rank() == 2).then(|| Arc::new(AtomicBool::new(true))));
        // Together, though not singly, these outlast an interrupted rank's patience.
        (0..count).for_each(|_| faults.inject(FaultSite::Transfer, Fault::Delay(SHORT / 2)));
        let gathered = comm.gather_state(&counters)?;
        comm.close()?;
        gathered.map_or(Ok(0), |state| Ok::<_, Error>(state.state_dict()?.names().count()))
    };
    let mut transports = comm::threads(3);
    let slow = faults.wrap(transports.remove(1));
    transports.insert(1, slow);
    thread::scope(|scope| {
        let threads = Vec::from_iter(transports.into_iter().map(|it| scope.spawn(|| rank(it))));
        let counts = threads.into_iter().map(|thread| thread.join().unwrap().unwrap());
        assert_eq!(Vec::from_iter(counts), [ENTRIES, 0, 0]);
    });
}

#[test]
fn the_first_error_stays_and_a_new_communicator_works() {
    let devices = cpus(2);
    for site in [FaultSite::Creation, FaultSite::Transfer, FaultSite::HealthCheck] {
        let (faults, mut transports) = (Faults::default(), comm::threads(2));
        faults.inject(site, Fault::Fail);
        let comm = Communicator::new(faults.wrap(transports.remove(0)), &devices[0], options());
        let (comm, expected) = (comm.unwrap(), format!("injected at {site:?}"));
        assert_error(comm.wait_until_ready(), &[&expected]);
        comm.abort(cause("a second error"));
        for later in [comm.health(), sum(&comm).map(drop), comm.barrier().map(drop), comm.close()] {
            assert_error(later, &[&expected]);
        }
        assert_eq!((comm.state(), faults.releases()), (State::Destroyed, 1));
    }
    let total = |comm: Communicator| sum(&comm)?.wait()?.item::<f32>();
    assert!(on_devices(&devices, options(), total).into_iter().all(|total| total.unwrap() == 2.0));
}

#[test]
fn a_stuck_health_check_does_not_hold_up_the_deadline() {
    let ranks = group(&[SHORT, PATIENCE]);
    ranks[0].1.inject(FaultSite::HealthCheck, Fault::Delay(PATIENCE));
    assert_error(ranks[0].0.wait_until_ready(), &["timed out"]);
}

#[test]
fn dropping_a_busy_communicator_releases_it_and_ends_its_handles() {
    let mut ranks = ready_group(2);
    let (comm, faults) = ranks.remove(0);
    let pending = sum(&comm).unwrap();
    drop(comm);
    assert_eq!(faults.releases(), 1);
    assert_error(pending.wait(), &["rank 0 dropped"]);
}

#[test]
fn workers_return_to_their_pool() {
    // These are more than the pool has workers.
    for _ in 0..300 {
        ready_group(1);
    }
    on_ranks(2, Communicator::close);
}

/// A result that was handed on before its transfer failed must not be readable.
pub fn check_replacing_nccl(launch: &Launch, device: &Device) -> Result<()> {
    let options = options().checked(false);
    let comm = Communicator::new(launch.transport(device)?, device, options)?;
    let doubled = |sum: Handle<Tensor>| (sum.ordered()? * 2.0).read();
    assert_eq!(doubled(sum(&comm)?)?.item::<f32>()?, 2.0 * comm.size() as f32);
    let mut lost = None;
    if comm.rank() == 0 {
        lost = Some(doubled(sum(&comm)?)?);
    }
    thread::sleep(SHORT * if comm.rank() == 0 { 1 } else { 20 });
    comm.abort(cause("given up"));
    if let Some(lost) = lost {
        assert_error(lost.item::<f32>(), &["given up"]);
    }
    drop(comm);

    let comm = Communicator::new(launch.transport(device)?, device, options.checked(true))?;
    assert_eq!(doubled(sum(&comm)?)?.item::<f32>()?, 2.0 * comm.size() as f32);
    let uneven = Tensor::from_vec(vec![0_u8; comm.rank() + 1], [comm.rank() + 1], device);
    assert_error(comm.all_gather(&uneven)?.wait(), &["of 1 u8", "of 2 u8"]);
    Ok(())
}

/// Whatever many threads do at once, all calls return, each callback runs once, states only advance,
/// and a rank has one error.
#[test]
fn the_state_machine_holds_under_a_seeded_stress() {
    for seed in 0..40 {
        let (ranks, mut rng) = (group(&[SHORT; 3]), Rng::new(seed, 0));
        let (added, called) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
        let (finished, all_finished) = mpsc::channel::<()>();
        let act = |(comm, faults): &(Communicator, Faults), rng: &mut Rng| match rng.below(40) {
            0 if seed % 2 == 0 => comm.abort(cause(&format!("abort {}", rng.below(1000)))),
            1 if seed % 3 == 0 => {
                let sites = [FaultSite::Creation, FaultSite::Transfer, FaultSite::HealthCheck];
                faults.inject(
                    rng.choose(&sites),
                    rng.choose(&[Fault::Fail, Fault::Delay(SHORT / 9)]),
                );
            }
            2 if seed % 5 == 0 => drop(comm.close()),
            3..10 => drop(comm.health()),
            10..14 => drop(comm.wait_until_ready()),
            14..24 => {
                let (called, inner, finished) = (called.clone(), comm.clone(), finished.clone());
                added.fetch_add(1, SeqCst);
                let callback = move |outcome: Result<()>| {
                    assert!(outcome.is_ok() || inner.health().is_err());
                    called.fetch_add(1, SeqCst);
                    drop(finished);
                };
                if rng.chance(0.5) {
                    comm.when_created(callback)
                } else {
                    comm.when_ended(callback)
                }
            }
            24..27 => {
                if let Ok(total) = sum(comm).and_then(Handle::wait) {
                    assert_eq!(total.item::<f32>().unwrap(), 3.0, "seed {seed}");
                }
            }
            _ => drop(sum(comm)),
        };
        thread::scope(|scope| {
            for rank in ranks.iter().cycle().take(12) {
                let mut rng = Rng::new(seed, 1 + rng.below(1 << 20) as u64);
                scope.spawn(move || {
                    let (mut state, mut first_error) = (State::NotCreated, None);
                    for _ in 0..20 {
                        act(rank, &mut rng);
                        let before = std::mem::replace(&mut state, rank.0.state());
                        assert!(before <= state, "seed {seed}: {before:?} became {state:?}");
                        let error = rank.0.health().err().map(|error| error.to_string());
                        assert!(first_error.is_none() || first_error == error, "seed {seed}");
                        first_error = error;
                    }
                });
            }
        });
        for (comm, faults) in &ranks {
            comm.abort(cause("the end"));
            drop(comm.close());
            assert!(comm.state() == State::Destroyed && faults.releases() > 0, "seed {seed}");
        }
        drop(finished);
        assert_eq!(all_finished.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
        assert_eq!(called.load(SeqCst), added.load(SeqCst), "seed {seed}");
    }
}
