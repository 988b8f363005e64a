//! Granting, recalling and revoking delegations.

use fanfs_xdr::Encoder;

use super::*;

const DELEGATED_READ: ShareAccess = ShareAccess::READ.union(ShareAccess::WANT_READ_DELEG);
const DELEGATED_WRITE: ShareAccess = ShareAccess::BOTH.union(ShareAccess::WANT_WRITE_DELEG);

/// The file, with its delegation's stateid in place of its open's.
async fn delegated(client: &Client, name: &str, access: ShareAccess) -> File {
    let file = client.open(&client.root().await, creating(name, access)).await.unwrap();
    client.close(&file).await.unwrap();
    File { stateid: file.delegation.expect("a delegation").stateid, ..file }
}

fn recall_of(file: &File) -> Callback {
    Callback::Recall(CbRecallArgs { stateid: file.stateid, truncate: false, handle: file.handle.clone() })
}

#[tokio::test(start_paused = true)]
async fn a_file_is_delegated_unasked_when_it_is_opened_again_and_not_soon_after_a_recall() {
    let (_cluster, a, b, root) = two_clients().await;
    let is_delegated = async || {
        let file = a.open(&root, creating("file", ShareAccess::READ)).await.unwrap();
        a.close(&file).await.unwrap();
        file.delegation.is_some()
    };
    assert_eq!([is_delegated().await, is_delegated().await], [false, true]);
    b.close(&b.create("file").await).await.unwrap();
    assert!(!is_delegated().await);
    sleep(61 * SECOND).await;
    assert!(is_delegated().await);
}

#[tokio::test(start_paused = true)]
async fn readers_share_a_file_and_its_holder_may_change_it() {
    let (_cluster, a, b, _) = two_clients().await;
    delegated(&a, "shared", DELEGATED_READ).await;
    delegated(&b, "shared", DELEGATED_READ).await;
    let own = delegated(&a, "own", DELEGATED_READ).await;
    a.chmod(&own.handle, 0o600).await.unwrap();
    a.write(&a.create("own").await, 0, b"x").await.unwrap();
    sleep(SECOND).await;
    assert_eq!((a.memory().callbacks.len(), b.memory().callbacks.len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn every_change_by_another_client_waits_for_the_delegation_to_come_back() {
    let (_cluster, a, b, root) = two_clients().await;
    a.memory().keeps_delegations = true;
    b.create("spare").await;
    for name in ["open", "write", "chmod", "link", "rename", "replace", "remove"] {
        let file = delegated(&a, name, DELEGATED_READ).await;
        let change = async || match name {
            "open" => b.open(&root, opening(name, WRITE)).await.map(drop),
            "write" => b.write(&File { stateid: StateId::ANONYMOUS, ..file.clone() }, 0, b"x").await,
            "chmod" => b.chmod(&file.handle, 0o600).await,
            "link" => b.link(&file.handle, &root, "linked").await,
            "rename" => b.rename((&root, name), (&root, "renamed")).await,
            "replace" => b.rename((&root, "spare"), (&root, name)).await,
            _ => b.remove(&root, name).await,
        };
        let before = a.stat(&file.handle).await;
        assert_eq!(change().await, Err(Status::Delay), "{name}");
        assert_eq!(a.stat(&file.handle).await, before, "{name}");
        assert_eq!(a.next_callback().await, recall_of(&file), "{name}");
        a.at(&file.handle, DelegReturnArgs(file.stateid)).await.unwrap();
        assert_eq!(change().await, Ok(()), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_prompt_return_spares_the_other_client_a_retry() {
    let (_cluster, a, b, root) = two_clients().await;
    delegated(&a, "file", DELEGATED_WRITE).await;
    let began = Instant::now();
    b.open(&root, opening("file", READ)).await.unwrap();
    assert!(began.elapsed() < SECOND / 20 && a.memory().delegations.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_user_who_may_not_change_the_file_sets_off_no_recall() {
    let (_cluster, a, b, root) = two_clients().await;
    let (file, stranger) = (delegated(&a, "file", DELEGATED_WRITE).await, b.as_user(1000));
    a.chmod(&file.handle, 0o600).await.unwrap();
    assert_eq!(stranger.open(&root, opening("file", READ)).await, Err(Status::Access));
    assert_eq!(stranger.chmod(&file.handle, 0o666).await, Err(Status::Perm));
    assert_eq!(stranger.remove(&root, "file").await, Err(Status::Perm));
    let anonymous = File { stateid: StateId::ANONYMOUS, ..file };
    assert_eq!(stranger.write(&anonymous, 0, b"x").await, Err(Status::Access));
    assert_eq!(stranger.truncate(&anonymous, 0).await, Err(Status::Access));
    sleep(SECOND).await;
    assert_eq!(a.memory().callbacks, []);
}

#[tokio::test(start_paused = true)]
async fn the_holder_of_a_write_delegation_is_asked_for_the_size() {
    let (_cluster, a, b, _) = two_clients().await;
    let file = delegated(&a, "file", DELEGATED_WRITE).await;
    let before = a.stat(&file.handle).await.unwrap();
    let cache = |change: u64, size: u64| {
        let mut values = Encoder::of(&change);
        values.put(&size);
        let mask = Bitmap::of(&[Attribute::Change, Attribute::Size]);
        a.memory().cached_attributes = Some(Attributes { mask, values: values.into_bytes() });
    };
    cache(before.change, 0);
    assert_eq!(b.stat(&file.handle).await.unwrap(), before);
    cache(before.change + 1, 500);
    let after = b.stat(&file.handle).await.unwrap();
    assert!(after.size == 500 && after.change > before.change && after.modified > before.modified);
    assert!(a.memory().callbacks.iter().all(|callback| matches!(callback, Callback::GetAttr(_))));
    assert_eq!(a.memory().delegations.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_will_not_tell_the_size_is_recalled() {
    let (_cluster, a, b, _) = two_clients().await;
    let file = delegated(&a, "file", DELEGATED_WRITE).await;
    b.stat(&file.handle).await.unwrap();
    assert!(matches!(a.next_callback().await, Callback::GetAttr(_)));
    assert_eq!(a.next_callback().await, recall_of(&file));
}

#[tokio::test(start_paused = true)]
async fn a_delegation_that_is_kept_for_a_lease_is_fenced_and_revoked() {
    let (cluster, a, b, root) = two_clients().await;
    a.memory().keeps_delegations = true;
    let file = delegated(&a, "file", DELEGATED_WRITE).await;
    let (segment, began) = (a.layout(&file, 0).await.unwrap(), Instant::now());
    patiently(async || b.open(&root, opening("file", READ)).await).await.unwrap();
    assert!((LEASE..LEASE + 2 * SECOND).contains(&began.elapsed()));
    assert_eq!(segment.write(0, b"late").await, Err(nfs3::Status::Stale));
    assert_eq!(a.write(&file, 0, b"late").await, Err(Status::DelegRevoked));
    assert_eq!(a.renew().await, Ok(SequenceFlags::RECALLABLE_STATE_REVOKED));
    a.in_session(FreeStateIdArgs(file.stateid)).await.unwrap();
    assert_eq!((a.renew().await, cluster.count("delegations")), (Ok(SequenceFlags::empty()), 0));
}

#[tokio::test(start_paused = true)]
async fn a_layout_taken_while_a_delegation_is_being_revoked_is_fenced_too() {
    let (cluster, a, b, root) = two_clients().await;
    a.memory().keeps_delegations = true;
    let file = delegated(&a, "file", DELEGATED_WRITE).await;
    a.layout(&file, 0).await.unwrap();
    cluster.data.hold_intents(true);
    assert_eq!(b.open(&root, opening("file", READ)).await, Err(Status::Delay));
    lease_runs_out().await;
    assert_eq!(b.open(&root, opening("file", READ)).await, Err(Status::Delay));
    cluster.data.hold_intents(false);
    sleep(SECOND).await;
    let segment = a.layout(&file, 0).await;
    patiently(async || b.open(&root, opening("file", READ)).await).await.unwrap();
    match segment {
        Ok(segment) => assert_eq!(segment.write(0, b"late").await, Err(nfs3::Status::Stale)),
        Err(status) => assert!(matches!(status, Status::RecallConflict | Status::DelegRevoked)),
    }
}

#[tokio::test(start_paused = true)]
async fn a_revoked_delegation_cannot_be_reclaimed() {
    let (mut cluster, a, b, root) = two_clients().await;
    a.memory().keeps_delegations = true;
    let file = delegated(&a, "file", DELEGATED_WRITE).await;
    patiently(async || b.open(&root, opening("file", WRITE)).await).await.unwrap();
    cluster.restart().await;
    a.establish().await.unwrap();
    let reclaim = claiming(Claim::Previous(DelegationType::Write), ShareAccess::BOTH);
    assert_eq!(a.open(&file.handle, reclaim).await, Err(Status::NoGrace));
}

#[tokio::test(start_paused = true)]
async fn a_delegation_can_stand_in_for_the_open() {
    let (cluster, a, _, root) = two_clients().await;
    let access = ShareAccess::READ | ShareAccess::WANT_OPEN_XOR_DELEGATION;
    let (opened, _) = a.follow(&root, creating("file", access)).await.unwrap();
    assert!(
        opened.flags.contains(OpenFlags::NO_OPEN_STATEID) && matches!(opened.delegation, Delegation::Read(_))
    );
    assert_eq!((cluster.count("opens"), cluster.count("delegations")), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn who_keeps_the_times_is_told_no_size_after_a_layoutcommit() {
    let (_cluster, a, _, root) = two_clients().await;
    let asked = Bitmap::of(&[Attribute::Change, Attribute::Size]);
    for (name, access, gets_size) in [
        ("plain", DELEGATED_WRITE, true),
        ("times", DELEGATED_WRITE | ShareAccess::WANT_DELEG_TIMESTAMPS, false),
    ] {
        let file = a.open(&root, creating(name, access)).await.unwrap();
        let commit = committing_layout(a.layout(&file, 0).await.unwrap().stateid, 1);
        let request =
            Request::at(&file.handle).then(commit).then(GetAttrArgs(asked)).then(GetAttrArgs(asked));
        let mut results = a.send(&request).await.after_handle().unwrap();
        results.take::<LayoutCommitArgs>().unwrap();
        assert_eq!(results.take::<GetAttrArgs>().unwrap().0.mask.contains(Attribute::Size), gets_size);
        assert_eq!(results.take::<GetAttrArgs>().unwrap().0.mask, asked);
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_has_no_size_that_only_a_holder_knows() {
    let (_cluster, a, b, root) = two_clients().await;
    delegated(&a, "file", DELEGATED_WRITE).await;
    for (client, gets_size) in [(&a, true), (&b, false)] {
        let page = ReadDirArgs { attributes: Bitmap::of(&[Attribute::Size]), ..listing(0, 4096) };
        let (entries, _) = client.list(&root, page).await.unwrap();
        assert_eq!(entries[0].attributes.mask.contains(Attribute::Size), gets_size);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_delegation_is_reclaimed_with_an_open_for_reading() {
    let (mut cluster, a, _, _) = two_clients().await;
    let file = delegated(&a, "file", DELEGATED_WRITE).await;
    cluster.restart().await;
    a.establish().await.unwrap();
    let reclaim = claiming(Claim::Previous(DelegationType::Write), ShareAccess::READ);
    let (opened, _) = a.follow(&file.handle, reclaim).await.unwrap();
    assert!(matches!(opened.delegation, Delegation::Write(_)), "{:?}", opened.delegation);
}

#[tokio::test(start_paused = true)]
async fn a_claim_under_a_delegation_checks_its_name() {
    let (_cluster, a, _, root) = two_clients().await;
    let claim = Claim::DelegateCurrent { stateid: StateId::ANONYMOUS, name: vec![b'n'; 70_000].into() };
    assert_eq!(a.open(&root, claiming(claim, ShareAccess::READ)).await, Err(Status::NameTooLong));
}
