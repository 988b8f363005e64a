//! A GETATTR that follows another operation in its call is as exact as one by itself.

use fanfs_xdr::Xdr;

use super::*;

const SIZE: GetAttrArgs = GetAttrArgs(Bitmap::of(&[Attribute::Size]));

fn take_size(results: &mut Results) -> u64 {
    u64::from_bytes(results.take::<GetAttrArgs>().unwrap().0.values).unwrap()
}

#[tokio::test(start_paused = true)]
async fn it_shows_what_only_the_data_server_knows() {
    let (_cluster, writer, observer, root) = two_clients().await;
    let file = writer.create("file").await;
    let layout = writer.layout(&file, 0).await.unwrap();

    layout.write(0, b"one").await.unwrap();
    let request = Request::at(&root).then(LookupArgs(bytes("file"))).then(SIZE);
    let mut results = observer.send(&request).await.after_handle().unwrap();
    results.take::<LookupArgs>().unwrap();
    assert_eq!(take_size(&mut results), 3);

    layout.write(3, b"two").await.unwrap();
    let request = Request::at(&root).then(opening("file", READ)).then(SIZE);
    let mut results = observer.send(&request).await.after_handle().unwrap();
    results.take::<OpenArgs>().unwrap();
    assert_eq!(take_size(&mut results), 6);

    // The file counts as current by now, but for the layout that is still out.
    writer.close(&file).await.unwrap();
    observer.stat(&file.handle).await.unwrap();
    layout.write(6, b"end").await.unwrap();
    let request = Request::at(&file.handle).then(returning_layout(layout.stateid)).then(SIZE);
    let mut results = writer.send(&request).await.after_handle().unwrap();
    results.take::<LayoutReturnArgs>().unwrap();
    assert_eq!(take_size(&mut results), 9);
}

#[tokio::test(start_paused = true)]
async fn it_shows_what_the_operations_in_between_have_done() {
    let (_cluster, client, _, root) = two_clients().await;
    let (file, other) = (client.create("file").await, client.create("other").await);
    client.truncate(&other, 7).await.unwrap();
    let look_up = || Request::at(&root).then(LookupArgs(bytes("file")));

    let request = look_up().then(PutFhArgs(other.handle.clone())).then(SIZE);
    let mut results = client.send(&request).await.after_handle().unwrap();
    results.take::<LookupArgs>().unwrap();
    assert_eq!(take_size(&mut results.after_handle().unwrap()), 7);

    let request = look_up().then(writing(file.stateid, 0, b"one")).then(SIZE);
    let mut results = client.send(&request).await.after_handle().unwrap();
    results.take::<LookupArgs>().unwrap();
    results.take::<WriteArgs>().unwrap();
    assert_eq!(take_size(&mut results), 3);
}
