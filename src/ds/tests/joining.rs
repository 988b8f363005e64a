//! Joining, the lease, and directories that cannot be used.

use fanfs_control::{Action, Advertised, DriveCondition, DriveReply, ObjectState};
use fanfs_layout::Secret;
use fanfs_xdr::List;

use super::*;

fn is_empty(directory: &TempDir) -> bool {
    std::fs::read_dir(directory.path()).unwrap().next().is_none()
}

#[tokio::test]
async fn a_blank_drive_is_formatted_once_the_metadata_server_is_there_and_says_so() {
    let (mds, known, blank) = (MockMds::start().await, small_drive().await, TempDir::new().unwrap());
    mds.script().is_away = true;
    let node = Node::start(mds.address, &[&known, &blank], Engine::Auto).await.unwrap();
    until(|| mds.script().callers >= 2).await;
    assert!(!node.server.is_ready() && is_empty(&blank));

    mds.script().is_away = false;
    until(|| node.server.is_ready()).await;
    let joins = mds.script().joins.clone();
    let reports = mds.script().reports.clone();
    assert_eq!(joins[0].address, Advertised::At(node.address));
    assert_eq!(joins[0].drives[1].identity, None);
    assert_eq!(joins.last().unwrap().drives[1].identity.unwrap().cluster, CLUSTER);
    assert_eq!(reports[0].filesystem, reports[1].filesystem);
    assert!(reports[1].free_bytes < reports[1].total_bytes);
    node.stop().await;
}

#[tokio::test]
async fn a_refusal_at_the_start_ends_the_server_and_changes_nothing() {
    let (mds, blank) = (MockMds::start().await, TempDir::new().unwrap());
    let refusal = async || {
        let node = Node::start(mds.address, &[&blank], Engine::Auto).await.unwrap();
        node.running.await.unwrap().unwrap_err().to_string()
    };
    mds.script().refusal = Some("is it mounted?".into());
    assert!(refusal().await.ends_with("is it mounted?"));
    mds.script().secret = Secret::from_text(&[b'o'; 32]);
    assert!(refusal().await.contains("wrong secret"));
    assert!(is_empty(&blank));
}

#[tokio::test]
async fn a_later_refusal_is_waited_out() {
    let (mds, drive) = (MockMds::start().await, small_drive().await);
    let node = Node::ready(&mds, &[&drive], Engine::Auto).await;
    mds.script().refusal = Some("not now".into());
    mds.link().connection().close();
    until(|| mds.script().joins.len() >= 3).await;
    assert!(!node.server.is_ready());
    mds.script().refusal = None;
    until(|| node.server.is_ready()).await;
}

#[tokio::test]
async fn requests_wait_for_the_lease_and_meet_the_fences_that_came_before_it() {
    let (mds, drive) = (MockMds::start().await, small_drive().await);
    mds.script().withholds_lease = true;
    let node = Node::start(mds.address, &[&drive], Engine::Auto).await.unwrap();
    let (mut first, mut second) = (node.client().await, node.client().await);
    let (fenced, served, ()) = tokio::join!(
        first.write(handle(1, Rights::WRITE), SEGMENT_BYTES, b"x", stable_how::FILE_SYNC),
        second.write(handle(2, Rights::WRITE), SEGMENT_BYTES, b"x", stable_how::FILE_SYNC),
        async {
            until(|| mds.script().heartbeats >= 3).await;
            assert!(!node.server.is_ready());
            mds.apply(1, FLOOR.next(), Action::Delete).await;
            mds.script().withholds_lease = false;
        }
    );
    assert_eq!((fenced.err(), served.err()), (Some(nfsstat3::NFS3ERR_STALE), None));
}

#[tokio::test]
async fn an_order_may_overtake_the_reply_to_the_join() {
    let (mds, drive) = (MockMds::start().await, small_drive().await);
    let silence = mds.silence.write().await;
    let _node = Node::start(mds.address, &[&drive], Engine::Auto).await.unwrap();
    until(|| mds.script().link.is_some()).await;
    let (reply, ()) = tokio::join!(mds.apply(1, FLOOR, Action::Seal), async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        drop(silence);
    });
    assert_eq!(reply, DriveReply::Objects(List(vec![ObjectState::Absent])));
}

#[tokio::test]
async fn a_silent_link_loses_the_lease_and_is_dialled_again() {
    let (mds, drive) = (MockMds::start().await, small_drive().await);
    let node = Node::ready(&mds, &[&drive], Engine::Auto).await;
    let (link, silence) = (mds.link(), mds.silence.write().await);
    until(|| link.connection().is_closed()).await;
    assert!(!node.server.is_ready());
    drop(silence);
    until(|| node.server.is_ready()).await;
}

#[tokio::test]
async fn a_drive_whose_identity_vanishes_fails_alone() {
    let (mds, gone, kept) = (MockMds::start().await, small_drive().await, small_drive().await);
    let node = Node::ready(&mds, &[&gone, &kept], Engine::Auto).await;
    std::fs::remove_file(gone.path().join("identity")).unwrap();
    until(|| mds.script().reports[0].condition == DriveCondition::Failed).await;
    let reply = mds.apply(1, FLOOR, Action::Seal).await;
    assert!(matches!(reply, DriveReply::Failed { reason } if reason.contains("identity file is gone")));

    let mut client = node.client().await;
    let on = |drive| DataHandle { drive: DriveId(drive), ..handle(1, Rights::ENDS_FILE) };
    assert_eq!(client.read(on(0), SEGMENT_BYTES, 1).await, Err(nfsstat3::NFS3ERR_IO));
    assert_eq!(client.read(on(1), SEGMENT_BYTES, 1).await, Ok((vec![], true)));
    node.stop().await;
}

#[tokio::test]
async fn a_directory_that_is_missing_listed_twice_or_held_is_refused() {
    let (mds, drive) = (MockMds::start().await, small_drive().await);
    let refusal = async |drives| {
        format!("{:#}", Node::start_on(mds.address, drives, Engine::Auto).await.err().unwrap())
    };
    let path = drive.path().to_owned();
    assert!(refusal(vec![path.join("missing")]).await.contains("cannot open the directory"));
    assert!(refusal(vec![path.clone(), path.join(".")]).await.contains("the same directory"));
    let _holder = Node::ready(&mds, &[&drive], Engine::Auto).await;
    assert!(refusal(vec![path]).await.contains("in use by another server"));
}
