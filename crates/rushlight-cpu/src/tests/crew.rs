use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};

use crate::crew::Crew;

/// Has three threads meet, of which one may then panic, and returns their seats.
fn meet(crew: &Crew, failing: Option<usize>) -> Vec<usize> {
    let (all, seats) = (Barrier::new(3), Mutex::new(Vec::new()));
    crew.share(2, &|seat| {
        all.wait();
        assert_ne!(Some(seat), failing);
        seats.lock().unwrap().push(seat);
    });
    let mut seats = seats.into_inner().unwrap();
    seats.sort();
    seats
}

#[test]
fn a_panic_on_any_thread_reaches_the_caller_and_the_crew_stays_usable() {
    for failing in 0..3 {
        let crew = Crew::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| meet(&crew, Some(failing)))).is_err());
        assert_eq!(meet(&crew, None), [0, 1, 2]);
    }
}
