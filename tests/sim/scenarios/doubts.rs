//! After a fault, others wait for the pages that a `close` has left dirty.

use tokio::time::Instant;

use super::closing::{other_machine, read_all};
use super::*;
use crate::client::File;
use crate::versions::take_snapshot;

impl Site {
    /// Closes `/f` while the head of its chain dies, which leaves a page dirty.
    async fn close_as_the_head_dies(&self) -> Arc<File> {
        let file = self.begin_writing("/f").await;
        let head = holders("/f").await[0];
        file.buffer(6, b"second").await;
        self.crash(head);
        file.close().await;
        assert!(!file.is_clean());
        file
    }
}

#[test]
fn an_open_waits_for_the_pages_that_a_dead_server_has_left_dirty() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        site.close_as_the_head_dies().await;
        let began = Instant::now();
        assert_eq!(read_all(&other_machine(), "/f").await, b"first second");
        assert!(began.elapsed() < 37 * SECOND, "the writer's CLOSE ends the wait");
    });
}

#[test]
fn a_snapshot_and_wait_do_so_too() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let file = site.close_as_the_head_dies().await;
        let wait = async {
            admin::run(admin::wait("/f")).await;
            assert!(file.is_clean());
        };
        assert!(tokio::join!(biased; take_snapshot("/", "s"), wait).0);
        assert_eq!(read_all(&other_machine(), "/.snapshot/s/f").await, b"first second");
    });
}

#[test]
fn a_lock_waits_for_the_pages_of_the_last_holder() {
    scenario(async || {
        let (site, rival) = (Site::start(3, rule("/", 2, 1)).await, other_machine());
        let (file, other) = (site.begin_writing("/f").await, rival.open("/f").await);
        file.try_lock().await.unwrap();
        file.buffer(6, b"second").await;
        site.crash(holders("/f").await[0]);
        file.unlock().await;
        other.try_lock().await.unwrap();
        assert_eq!(other.read(0, 99).await.unwrap(), b"first second");
    });
}

#[test]
fn a_writer_that_keeps_its_file_open_holds_others_only_until_its_write_back_has_run() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let _open = site.begin_writing("/f").await;
        site.restart(Host::METADATA);
        site.until_warned("1 file is in doubt").await;
        let began = Instant::now();
        assert_eq!(read_all(&other_machine(), "/f").await, b"first ");
        assert!((35..43).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    });
}

#[test]
fn a_restart_does_not_hide_a_call_that_is_stuck_at_a_silent_node() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let file = site.begin_writing("/f").await;
        file.sync().await;
        file.buffer(6, b"second").await;
        site.cut_power(holders("/f").await[0]);
        let restart = async {
            sleep(SECOND).await;
            site.restart(Host::METADATA);
        };
        tokio::join!(biased; file.close(), restart);
        assert!(!file.is_clean());
        assert_eq!(read_all(&other_machine(), "/f").await, b"first second");
    });
}

#[test]
fn a_doubt_outlasts_a_write_back_that_cannot_reach_its_node() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.close_as_the_head_dies().await;
        for node in site.nodes() {
            network().set_cut(node.ip(), site.machine.host.ip(), true);
        }
        assert_eq!(read_all(&other_machine(), "/f").await, b"first second");
    });
}
