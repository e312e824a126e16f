//! The biased lock and the revocable cell let one side in at a time: in loom with a fence on each side, and on real
//! threads with the kernel's.

use super::{Revocable, biased};

struct Shared<T>(Revocable<T>);

// SAFETY: in each test one thread is the owner and one the visitor, and the value is a count.
unsafe impl<T> Sync for Shared<T> {}
// SAFETY: the value is a count.
unsafe impl<T> Send for Shared<T> {}

#[cfg(loom)]
#[test]
fn the_owner_of_a_revocable_cell_sees_every_visit_and_is_told_of_it() {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    /// The visits that the owner has not been told of, and all changes.
    type Counts = UnsafeCell<(u32, u32)>;
    fn change(cell: &Counts, change: impl FnOnce(&mut (u32, u32))) {
        // SAFETY: loom fails the model if the access races with another.
        cell.with_mut(|counts| change(unsafe { &mut *counts }))
    }
    let own =
        |cell: &Counts| change(cell, |counts| *counts = (0, counts.1 + u32::from(counts.0 == 0)));
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || {
        let shared = Arc::new(Shared(Revocable::new(Counts::new((0, 0)))));
        let other = shared.clone();
        let visitor = loom::thread::spawn(move || {
            // SAFETY: only this thread visits.
            let visits = (0..2).filter_map(|_| unsafe { other.0.visit() });
            visits.map(|cell| change(&cell, |it| *it = (it.0 + 1, it.1 + 1))).count() as u32
        });
        let enter = || shared.0.enter(|cell| change(cell, |counts| counts.0 = 0)).unwrap();
        let quick = u32::from(shared.0.try_enter().map(|cell| own(&cell)).is_some());
        own(&enter());
        let visits = visitor.join().unwrap();
        change(&enter(), |counts| assert_eq!(*counts, (0, visits + quick + 1)));
    });
}

#[cfg(not(loom))]
#[test]
fn no_change_is_lost_between_the_owner_of_a_revocable_cell_and_its_visitor() {
    const VISITS: usize = 500;
    let add = |count: &mut usize| *count = std::hint::black_box(*count) + 1;
    let (shared, mut own) = (&Shared(Revocable::new(0)), 0);
    std::thread::scope(|scope| {
        let visitor = scope.spawn(move || {
            // SAFETY: only this thread visits.
            let visits = std::iter::repeat_with(|| unsafe { { shared }.0.visit() }).flatten();
            visits.take(VISITS).for_each(|mut count| add(&mut count));
        });
        while !visitor.is_finished() {
            let mut count = shared.0.enter(|_| ()).unwrap();
            assert!(shared.0.enter(|_| ()).is_none());
            add(&mut count);
            drop(count);
            own += 1;
            (0..own % 64).for_each(|_| std::hint::spin_loop());
        }
    });
    assert_eq!(*shared.0.enter(|_| ()).unwrap(), own + VISITS);
}

#[cfg(loom)]
#[test]
fn the_owner_and_the_visitor_are_never_inside_together() {
    use loom::cell::UnsafeCell;

    // SAFETY: loom fails the model if the access races with another.
    let add = |cell: &UnsafeCell<u32>| cell.with_mut(|count| unsafe { count.replace(*count + 1) });
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || {
        let (mut owner, mut visitor) = biased(UnsafeCell::new(0));
        let visit = loom::thread::spawn(move || add(&visitor.lock().unwrap()));
        add(&owner.lock());
        add(&owner.lock());
        visit.join().unwrap();
        assert_eq!(add(&owner.lock()), 3);
    });
}

#[cfg(not(loom))]
#[test]
fn no_change_is_lost_between_a_busy_owner_and_a_visitor() {
    const VISITS: u64 = 500;
    let add = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
    let (mut owner, mut visitor) = biased(0);
    let visits =
        std::thread::spawn(move || (0..VISITS).for_each(|_| add(&mut visitor.lock().unwrap())));
    let mut own = 0;
    while !visits.is_finished() {
        (0..1000).for_each(|_| add(&mut owner.lock()));
        own += 1000;
        std::thread::yield_now();
    }
    visits.join().unwrap();
    assert_eq!(*owner.lock(), own + VISITS);
}

#[cfg(loom)]
#[test]
fn the_favoured_thread_and_the_holder_of_the_mutex_are_never_inside_together() {
    use loom::cell::UnsafeCell;
    use loom::sync::{Arc, Mutex};

    fn add((bias, mutex, cell): &(super::Bias, Mutex<()>, UnsafeCell<u32>), thread: u64) -> u32 {
        // SAFETY: loom fails the model if the access races with another.
        let add = || cell.with_mut(|count| unsafe { count.replace(*count + 1) });
        if bias.enter(thread) {
            assert!(bias.enter(thread));
            bias.leave();
            let before = add();
            bias.leave();
            return before;
        }
        let _held = mutex.lock().unwrap();
        while !bias.revoke() {
            loom::thread::yield_now();
        }
        assert!(thread == 2 || bias.grant(thread));
        add()
    }
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(|| {
        let shared = Arc::new(Default::default());
        add(&shared, 1);
        let other = shared.clone();
        let other = loom::thread::spawn(move || add(&other, 2));
        (0..2).for_each(|_| _ = add(&shared, 1));
        other.join().unwrap();
        assert_eq!(add(&shared, 1), 4);
    });
}
