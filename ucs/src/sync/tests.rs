//! The biased lock lets one side in at a time: in loom with a fence on each side, and on real
//! threads with the kernel's.

use super::biased;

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
