//! Whoever probes only what a drive lists knows as much as one who probes everything.

use fanfs_control::{ChangeCursor, Changes};
use fanfs_rt::rng::{one_in, pick, within};

use super::Persistence::{Stable, Unstable};
use super::*;

const OBJECTS: u64 = 6;

/// What a metadata server knows of the file, by object.
#[derive(Default)]
struct Observer {
    cursor: Option<ChangeCursor>,
    states: [Option<ObjectState>; OBJECTS as usize],
    full_rounds: usize,
}

impl Observer {
    async fn refresh(&mut self, drive: &TestDrive) {
        let Changes { objects, next } = drive.list_changes(FILE, self.cursor).unwrap();
        self.full_rounds += usize::from(objects.is_none());
        for ObjectId(object) in objects.map_or_else(|| (0..OBJECTS).map(ObjectId).collect(), |it| it.0) {
            self.states[object as usize] = Some(drive.state(ticket(object, 1)).await);
        }
        self.cursor = Some(next);
    }
}

async fn change_something(drive: &TestDrive) {
    let (object, start) = (within(0..OBJECTS), within(0..20_000));
    let (target, range) = (ticket(object, 1), start..start + within(1..6000));
    match within(0..5) {
        0 => drive.allocate(target, range).await.unwrap(),
        1 => drive.write_zeros(target, range).await.unwrap(),
        2 => drive.copy((target, range), (drive, ticket((object + 1) % OBJECTS, 1), 0)).await.unwrap(),
        3 => drive.commit(target).await.unwrap(),
        _ => {
            let data = vec![1; range.count()];
            drive.put(target, start, &data, pick(&[Stable, Unstable])).await.unwrap();
        }
    }
}

#[tokio::test]
async fn every_change_is_listed_and_only_a_restart_has_everything_probed() {
    let (disk, mut observer) = (formatted(0).await, Observer::default());
    for starts in 1..=4 {
        serve(&disk, async |drive| {
            for _ in 0..100 {
                change_something(drive).await;
                if one_in(2) {
                    observer.refresh(drive).await;
                    for object in 0..OBJECTS {
                        assert_eq!(
                            observer.states[object as usize],
                            Some(drive.state(ticket(object, 1)).await)
                        );
                    }
                }
            }
        })
        .await;
        assert_eq!(observer.full_rounds, starts);
        disk.cut_power();
    }
}

#[tokio::test]
async fn a_read_is_listed_only_if_it_finds_its_object_lost() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        for object in 1..=2 {
            drive.put(ticket(object, 1), 0, b"data", Stable).await.unwrap();
        }
        let since = drive.list_changes(FILE, None).unwrap().next;
        drive.put(Ticket { file: FileId(FILE.0 + 1), ..ticket(3, 1) }, 0, b"other", Stable).await.unwrap();
        disk.unlink(&object_name(ObjectId(2)));
        assert!(drive.read_all(ticket(1, 1)).await.is_ok());
        assert!(drive.read_all(ticket(2, 1)).await.is_err());
        assert_eq!(drive.list_changes(FILE, Some(since)).unwrap().objects.unwrap().0, [ObjectId(2)]);
    })
    .await;
}
