//! Transactions on several threads, in the interleavings that `shuttle` chooses, and what a rollback leaves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use fanfs_layout::{Epoch, FileId};
use fanfs_store::MemoryDisk;
use futures_util::FutureExt;
use parking_lot::Mutex;
use shuttle::thread;

use super::Txn;
use super::db::Db;
use super::locks::Locks;
use super::retry::Retry;
use crate::error::FsError;
use crate::limits::ServerLimits;
use crate::schema::{LINKED_BYTES, ORPHANS, Row, XATTR_VALUES};
use crate::server::at_once;

const ACCOUNT_COUNT: u64 = 3;
const OPENING_BALANCE: u64 = 100;

impl Db {
    /// Opens a store in memory that caches nothing, so that every first read is a miss.
    pub fn in_memory(scheduler: Option<fn()>) -> Self {
        let disk = MemoryDisk::default();
        disk.set_cache_bytes(0);
        at_once(Self::with_locks(disk.open(), &ServerLimits::SMALL, Locks::new(scheduler))).unwrap()
    }

    pub fn run_at_once<'a, T>(
        &'a self,
        body: impl FnMut(&mut Txn<'a>) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        at_once(self.run(Retry::Never, body)).provisional()
    }
}

/// Runs `test` in this many interleavings, which are the same each time.
pub fn explore(count: usize, test: fn()) {
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, count), config).run(test);
}

fn row(number: u64) -> Row<u64> {
    LINKED_BYTES.at(FileId(number % ACCOUNT_COUNT))
}

fn balance(txn: &mut Txn, number: u64) -> Result<u64, FsError> {
    Ok(txn.get(&row(number))?.unwrap_or(OPENING_BALANCE))
}

/// The rows are read before they are written, and in any order, so locks are upgraded and taken out of order.
fn transfer(txn: &mut Txn, from: u64, to: u64, amount: u64) -> Result<(), FsError> {
    let (source, target) = (balance(txn, from)?, balance(txn, to)?);
    txn.put(&row(from), &(source - amount));
    txn.put(&row(to), &(target + amount));
    Ok(())
}

#[test]
fn transactions_behave_as_if_they_ran_in_turn() {
    explore(300, || {
        let (db, effects) = (
            Arc::new(Db::in_memory(Some(thread::yield_now))),
            Arc::new(Mutex::new([OPENING_BALANCE; ACCOUNT_COUNT as usize])),
        );
        let movers = [(0, 1, 1), (1, 0, 2), (1, 2, 4), (2, 0, 8)].map(|(from, to, amount)| {
            let (db, effects) = (db.clone(), effects.clone());
            thread::spawn(move || {
                db.run_at_once(|txn| {
                    txn.on_commit(|| {
                        let mut balances = effects.lock();
                        balances[from as usize] -= amount;
                        balances[to as usize] += amount;
                    });
                    transfer(txn, from, to, amount)
                })
                .unwrap();
            })
        });
        let audit = || {
            db.run_at_once(|txn| {
                Ok(([balance(txn, 0)?, balance(txn, 1)?, balance(txn, 2)?], *effects.lock()))
            })
            .unwrap()
        };
        let (rows, in_memory) = audit();
        assert_eq!((rows.iter().sum::<u64>(), rows), (3 * OPENING_BALANCE, in_memory));
        for mover in movers {
            mover.join().unwrap();
        }
        assert_eq!(audit(), ([109, 95, 96], [109, 95, 96]));
    });
}

#[test]
fn nothing_runs_beside_a_transaction_that_runs_alone() {
    explore(100, || {
        let (db, mode) = (Arc::new(Db::in_memory(Some(thread::yield_now))), Arc::new(AtomicBool::new(false)));
        let others = [0, 1].map(|number| {
            let (db, mode) = (db.clone(), mode.clone());
            thread::spawn(move || {
                db.run_at_once(|txn| {
                    let (seen, mode) = (mode.load(Ordering::SeqCst), &mode);
                    txn.on_commit(move || assert_eq!(mode.load(Ordering::SeqCst), seen));
                    transfer(txn, number, number + 1, 1)
                })
                .unwrap();
            })
        });
        db.run_at_once(|txn| {
            txn.run_alone()?;
            txn.on_commit(|| mode.store(true, Ordering::SeqCst));
            Ok(())
        })
        .unwrap();
        for other in others {
            other.join().unwrap();
        }
    });
}

#[test]
fn every_intent_up_to_a_closed_epoch_is_in_the_store() {
    explore(200, || {
        let db = Arc::new(Db::in_memory(Some(thread::yield_now)));
        let writers = [0, 1, 2].map(|number| {
            let db = db.clone();
            thread::spawn(move || {
                db.run_at_once(|txn| {
                    let epoch = txn.next_epoch();
                    txn.put(&ORPHANS.at(FileId(epoch.0)), &FileId(epoch.0));
                    transfer(txn, number, number + 1, 1)
                })
                .unwrap();
            })
        });
        let up_to = |epoch: Epoch| {
            db.run_at_once(|txn| txn.scan_all(&ORPHANS.all()))
                .unwrap()
                .into_iter()
                .filter(|it| it.0 <= epoch.0)
                .count()
        };
        let mut seen = Vec::new();
        for _ in 0..8 {
            thread::yield_now();
            if let Some(closed) = db.epochs().closed().now_or_never() {
                seen.push((closed, up_to(closed)));
            }
        }
        for writer in writers {
            writer.join().unwrap();
        }
        for (closed, count) in seen {
            assert_eq!(up_to(closed), count);
        }
    });
}

#[test]
fn only_success_and_an_explicit_wait_commit() {
    let outcome_of = |end: fn(&mut Txn) -> Result<(), FsError>| {
        let (db, effects) = (Db::in_memory(None), AtomicU64::new(0));
        let _ = db.run_at_once(|txn| {
            txn.on_commit(|| {
                effects.fetch_add(1, Ordering::SeqCst);
            });
            transfer(txn, 0, 1, 1)?;
            end(txn)
        });
        (db.run_at_once(|txn| balance(txn, 1)).unwrap() - OPENING_BALANCE, effects.load(Ordering::SeqCst))
    };
    assert_eq!(outcome_of(|_| Ok(())), (1, 1));
    assert_eq!(outcome_of(|txn| Err(txn.commit_then_retry())), (1, 1));
    assert_eq!(outcome_of(|_| Err(FsError::Wait)), (0, 0));
    assert_eq!(
        outcome_of(|txn| {
            txn.commit_then_retry();
            Err(FsError::NoSpace)
        }),
        (0, 0)
    );
}

#[test]
fn a_body_that_passes_over_a_miss_is_run_again() {
    let db = Db::in_memory(None);
    db.run_at_once(|txn| transfer(txn, 0, 1, 7)).unwrap();
    assert_eq!(db.run_at_once(|txn| Ok(balance(txn, 1).unwrap_or(0))), Ok(OPENING_BALANCE + 7));
}

#[test]
fn the_rows_of_a_new_id_are_read_without_a_miss() {
    let (db, mut run_count) = (Db::in_memory(None), 0);
    db.run_at_once(|txn| {
        run_count += 1;
        assert_eq!(run_count, 1);
        let file = txn.new_file_id();
        assert_eq!(txn.get(&ORPHANS.at(file))?, None);
        txn.put(&XATTR_VALUES.at((file, &b"name"[..])), &"value".into());
        assert_eq!(txn.scan_all(&XATTR_VALUES.under(file))?, ["value"]);
        Ok(())
    })
    .unwrap();
}

/// `shuttle` does not reach the queues of the stripes, whose waiters are tasks.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn every_transaction_that_queues_for_a_lock_gets_it() {
    let db = Arc::new(Db::in_memory(None));
    let mut tasks = tokio::task::JoinSet::new();
    for number in 0..32 {
        let db = db.clone();
        tasks.spawn(async move {
            for round in 0..300 {
                let run = db.run(Retry::Never, |txn| {
                    if round % 100 == number {
                        txn.run_alone()?;
                    }
                    transfer(txn, number + round, number + round + 1, 1)
                });
                run.await.provisional().unwrap();
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(
        db.run_at_once(|txn| Ok([balance(txn, 0)?, balance(txn, 1)?, balance(txn, 2)?])),
        Ok([OPENING_BALANCE; 3])
    );
}
