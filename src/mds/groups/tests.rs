use std::process::Command;
use std::sync::mpsc;

use futures_util::future::join_all;
use tokio::time::advance;

use super::*;

type Answer = io::Result<Option<Vec<u32>>>;

/// A user database that answers each lookup with the next thing sent to it, and hangs until then.
fn scripted() -> (Groups, mpsc::Sender<Answer>) {
    let (script, answers) = mpsc::channel();
    let answers = Mutex::new(answers);
    (Groups::new(Box::new(move |_| answers.lock().recv().unwrap_or(Ok(None)))), script)
}

/// The paused clock may end a wait before the thread has run. Then this sees that lookup to its end.
async fn patiently(groups: &Groups, uid: u32) -> Option<Vec<u32>> {
    let mut answer = match groups.of(uid).await {
        Ok(membership) => return membership.map(|gids| gids.to_vec()),
        Err(_) => groups.0.known.lock().in_flight.get(&uid).cloned(),
    };
    if let Some(answer) = &mut answer {
        answer.changed().await.unwrap();
    }
    groups
        .0
        .known
        .lock()
        .cached
        .get(&uid)
        .and_then(|(membership, _)| membership.as_deref().map(<[u32]>::to_vec))
}

#[tokio::test(start_paused = true)]
async fn answers_are_kept_until_they_expire_and_failures_not_at_all() {
    let (groups, script) = scripted();
    for answer in [Err(io::Error::other("down")), Ok(Some(vec![1, 2])), Ok(None), Ok(Some(vec![3]))] {
        script.send(answer).unwrap();
    }
    assert_eq!(patiently(&groups, 7).await, None);
    assert_eq!(patiently(&groups, 7).await, Some(vec![1, 2]));
    assert_eq!(patiently(&groups, 7).await, Some(vec![1, 2]));
    assert_eq!(patiently(&groups, 8).await, None);
    assert_eq!(patiently(&groups, 8).await, None);
    advance(LIFETIME).await;
    assert_eq!(patiently(&groups, 7).await, Some(vec![3]));
}

#[tokio::test(start_paused = true)]
async fn a_hanging_database_takes_one_thread_for_each_user_up_to_a_limit() {
    let (groups, _script) = scripted();
    let outcomes = join_all((0..10).map(|_| groups.of(0))).await;
    assert!(outcomes.iter().all(|outcome| *outcome == Err(FsError::Wait)));
    // Each thread holds a reference.
    assert_eq!(Arc::strong_count(&groups.0), 2);
    join_all((0..2 * LOOKUPS_MAX as u32).map(|uid| groups.of(uid))).await;
    assert_eq!(Arc::strong_count(&groups.0), 1 + LOOKUPS_MAX);
}

#[tokio::test]
async fn a_lasting_decision_tells_a_failure_from_an_unknown_user() {
    let (groups, script) = scripted();
    for answer in [Err(io::Error::other("down")), Ok(None)] {
        script.send(answer).unwrap();
    }
    assert!(groups.surely_of(7).await.unwrap_err().to_string().contains("cannot look up user 7"));
    assert_eq!(groups.surely_of(7).await.unwrap(), None);
    tokio::time::pause();
    assert!(groups.surely_of(8).await.unwrap_err().to_string().contains("does not answer"));
}

#[test]
fn the_c_library_agrees_with_id() {
    let listed = String::from_utf8(Command::new("id").args(["-G", "root"]).output().unwrap().stdout).unwrap();
    let expected: Vec<u32> = listed.split_whitespace().map(|gid| gid.parse().unwrap()).collect();
    let found = nss::groups_of(0).unwrap().unwrap();
    assert!(expected.iter().all(|gid| found.contains(gid)) && found.iter().all(|gid| expected.contains(gid)));
}
