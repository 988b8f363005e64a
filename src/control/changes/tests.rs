//! A drive's answers against a plain list of every change.

use std::collections::BTreeSet;

use fanfs_rt::rng::{one_in, pick, within};
use fanfs_testkit::fuzz::rounds;

use super::*;

const FILE: FileId = FileId(1);

#[test]
fn an_answer_is_exact_or_says_that_it_is_unknown() {
    rounds(50, |_| {
        let (files_max, objects_max) = (within(1..6), within(1..30));
        let mut log = ChangeLog::with_limits(files_max, objects_max);
        let mut history = Vec::new();
        // Each file's cursors, with the length that the history had then.
        let mut cursors: [Vec<(ChangeCursor, usize)>; 4] = Default::default();
        for _ in 0..1000 {
            let index = within(0..cursors.len());
            let (file, cursors) = (FileId(index as u64), &mut cursors[index]);
            if one_in(200) {
                log = ChangeLog::with_limits(files_max, objects_max);
            } else if one_in(3) {
                let is_stale = !cursors.is_empty() && one_in(4);
                let since = if is_stale { Some(pick(cursors)) } else { cursors.last().copied() };
                let Changes { objects, next } = log.list(file, since.map(|(cursor, _)| cursor));
                if let Some(objects) = objects {
                    let later = history[since.unwrap().1..].iter().filter(|(of, _)| *of == file);
                    let expected: BTreeSet<_> = later.map(|&(_, object)| object).collect();
                    assert_eq!(BTreeSet::from_iter(objects.0), expected);
                }
                cursors.push((next, history.len()));
            } else {
                let object = ObjectId(within(0..8));
                log.note(file, object);
                history.push((file, object));
            }
            assert_eq!(
                log.object_count,
                log.watches.values().map(|watch| watch.changed.len()).sum::<usize>()
            );
            assert!(log.watches.len() <= files_max && log.object_count <= objects_max);
        }
    });
}

#[test]
fn an_answer_that_was_lost_is_given_again() {
    let mut log = ChangeLog::default();
    let first = log.list(FILE, None);
    assert_eq!(first.objects, None);
    log.note(FILE, ObjectId(7));
    let lost = log.list(FILE, Some(first.next));
    assert_eq!(lost.objects, Some(List(vec![ObjectId(7)])));
    assert_eq!(log.list(FILE, Some(first.next)), lost);
    assert_eq!(log.list(FILE, Some(lost.next)).objects, Some(List::default()));
}

#[test]
fn more_changes_than_fit_an_answer_are_unknown() {
    for (count, listed) in [(BATCH_MAX, Some(BATCH_MAX)), (BATCH_MAX + 1, None)] {
        let mut log = ChangeLog::default();
        let since = log.list(FILE, None).next;
        for object in 0..count {
            log.note(FILE, ObjectId(object as u64));
        }
        assert_eq!(log.list(FILE, Some(since)).objects.map(|objects| objects.len()), listed);
    }
}
