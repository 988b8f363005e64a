//! Rebuilding, rebalancing and following policies.

use tokio::time::Instant;

use super::*;

/// The letters of three tables in the store.
const HOLDINGS: u8 = b'h';
const INODES: u8 = b'i';
const SEGMENTS: u8 = b's';

async fn count_with(paths: &[String], copies: usize) -> usize {
    let mut count = 0;
    for path in paths {
        count += usize::from(holders(path).await.len() == copies);
    }
    count
}

#[test]
fn nothing_is_rebuilt_before_rebuild_after() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        site.fill("", 6).await;
        let (node, before) = (site.nodes()[0], site.files_sent());
        let held = site.object_count(node);
        site.cut_power(node);
        sleep(REBUILD_AFTER).await;
        assert_eq!(site.files_sent(), before);
        sleep(LEASE + SECOND).await;
        assert!(held > 0 && site.files_sent() == before + held);
    });
}

#[test]
fn the_most_endangered_data_is_rebuilt_first() {
    scenario(async || {
        let site = Site::slow(3, &[rule("/three", 3, 1)]).await;
        site.machine.make_directory("/three").await;
        site.add_node(1, |_| {});
        site.until_healthy().await;
        let (safer, endangered) = (site.fill("/three", 16).await, site.fill("", 24).await);
        site.destroy(site.nodes()[0]);
        site.until_short_of_copies(|count| count > 0).await;
        let (unharmed, harmed) = (count_with(&safer, 3).await, 24 - count_with(&endangered, 2).await);
        assert!(unharmed <= 8 && harmed >= 6, "{unharmed}, {harmed}");
        while count_with(&endangered, 2).await < 24 {
            sleep(SECOND / 4).await;
        }
        // A node that no endangered file needs may do other work.
        let early = count_with(&safer, 3).await - unharmed;
        assert!(early <= 2, "{early} files with two copies went first");
    });
}

#[test]
fn rebalancing_gives_way_to_a_rebuild() {
    scenario(async || {
        let site = Site::slow(3, &[]).await;
        site.fill("", 60).await;
        site.destroy(site.nodes()[0]);
        sleep(REBUILD_AFTER - SECOND).await;
        site.add_node(1, |_| {});
        sleep(5 * SECOND).await;
        assert!(site.status().segments.short_of_copies > 0);
    });
}

#[test]
fn a_rebuild_resumes_after_a_restart() {
    scenario(async || {
        let site = Site::slow(2, &[]).await;
        let paths = site.fill("", 12).await;
        site.destroy(site.nodes()[0]);
        sleep(REBUILD_AFTER - SECOND).await;
        let (fresh, before) = (site.add_node(1, |_| {}), site.files_sent());
        site.until_short_of_copies(|count| (1..=6).contains(&count)).await;
        site.restart(Host::METADATA);
        until(|| Some(site.object_count(fresh)).filter(|&count| count < 12).map_or(Ok(()), Err)).await;
        site.until_short_of_copies(|count| count == 0).await;
        assert!((12..=13).contains(&(site.files_sent() - before)));
        site.lose(site.nodes()[0]).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_rebuild_keeps_to_move_rate() {
    scenario(async || {
        let site = Site::slow(2, &[]).await;
        site.fill("", 12).await;
        site.destroy(site.nodes()[0]);
        sleep(2 * REBUILD_AFTER).await;
        let began = Instant::now();
        site.add_node(1, |_| {});
        site.until_short_of_copies(|count| count == 0).await;
        assert!((11 * SECOND..14 * SECOND).contains(&began.elapsed()), "{:?}", began.elapsed());
    });
}

#[test]
fn a_new_node_gets_its_share_and_no_more() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (paths, before) = (site.fill("", 24).await, site.files_sent());
        site.add_node(1, |_| {});
        sleep(10 * SECOND).await;
        site.assert_sound(2).await;
        let counts: Vec<_> = site.nodes().into_iter().map(|node| site.object_count(node)).collect();
        assert!(counts.iter().all(|count| (10..=14).contains(count)), "{counts:?}");
        assert!(site.files_sent() - before <= 14);
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_changed_policy_applies_to_files_that_exist() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        site.machine.make_directory("/deep").await;
        let paths = site.fill("/deep", 3).await;
        for copies in [3, 1] {
            site.config.borrow_mut().policies = vec![rule("/", copies, 1)];
            site.restart(Host::METADATA);
            sleep(SECOND).await;
            site.assert_sound(copies as usize).await;
        }
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_rename_applies_the_policy_of_the_new_path() {
    scenario(async || {
        let site = Site::slow(3, &[rule("/three", 3, 1)]).await;
        for directory in ["/three", "/directory"] {
            site.machine.make_directory(directory).await;
        }
        site.fill("/directory", 1).await;
        site.fill("/three", 1).await;
        site.machine.rename("/directory", "/three/directory").await;
        site.machine.rename("/three/0", "/0").await;
        admin::run(admin::wait("/")).await;
        assert_eq!((holders("/three/directory/0").await.len(), holders("/0").await.len()), (3, 2));
    });
}

#[test]
fn a_node_stays_given_up_over_a_restart() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 2).await;
        site.lose(site.nodes()[0]).await;
        site.until_short_of_copies(|count| count == 2).await;
        site.restart(Host::METADATA);
        sleep(2 * SECOND).await;
        assert_eq!(site.status().segments.short_of_copies, 2);
    });
}

#[test]
fn a_new_node_also_gets_its_share_of_what_was_not_yet_sealed() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        for number in 0..6 {
            site.write(&format!("/{number}")).await;
        }
        let node = site.add_node(1, |_| {});
        sleep(20 * SECOND).await;
        assert!(site.object_count(node) >= 2);
    });
}

#[test]
fn a_survey_that_meets_a_store_error_goes_on_once_that_has_passed() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (paths, dead) = (site.fill("", 6).await, site.nodes()[0]);
        site.store.set_unreadable(Some(HOLDINGS));
        site.lose(dead).await;
        sleep(2 * REBUILD_AFTER).await;
        site.store.set_unreadable(None);
        sleep(70 * SECOND).await;
        for path in &paths {
            assert_eq!(holders(path).await.len(), 2, "{path}");
        }
    });
}

#[test]
fn a_review_that_meets_a_store_error_skips_no_file() {
    for table in [INODES, SEGMENTS] {
        scenario(async || {
            let site = Site::start(2, rule("/", 1, 1)).await;
            site.machine.make_directory("/inner").await;
            site.fill("/inner", 1).await;
            // The server's cache is empty after that.
            site.restart(Host::METADATA);
            site.store.set_unreadable(Some(table));
            site.follow(&[]);
            sleep(5 * SECOND).await;
            site.store.set_unreadable(None);
            until_in("/inner/0", "default default").await;
        });
    }
}
