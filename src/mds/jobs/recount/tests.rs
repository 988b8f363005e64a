//! The correction of a store whose figures are too high.

use super::*;
use crate::harness::*;
use crate::objects::objects_after;

const MIB: u64 = 1 << 20;

/// Makes every object count `extra_bytes` more, in a store that has not been corrected.
fn inflate(tx: &mut Tx, extra_bytes: u64) -> Result<(), FsError> {
    for object in objects_after(tx, ObjectId::default(), usize::MAX)? {
        tx.objects().update(object.id, |it| it.object.allocated_bytes += extra_bytes)?;
    }
    for inode in tx.scan_all(&INODES.all())?.iter().filter(|inode| inode.file().is_ok()) {
        recount_file(tx, inode.id)?;
    }
    tx.delete(&RECOUNT.at(()));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn stored_figures_are_corrected_for_sparse_and_shared_files_too() {
    let (mut cluster, client) = (Cluster::start().await, Client::mount("a").await);
    client.mkdir(&client.root().await, "shared").await.unwrap();
    client.put("/shared/f", &[1; 5000]).await.unwrap();
    let sparse = client.create("sparse").await;
    client.write(&sparse, MIB + MIB / 2, &[1; 3000]).await.unwrap();
    client.close(&sparse).await.unwrap();
    for index in 0..PAGE_ROWS {
        client.put(&format!("/{index}"), b"x").await.unwrap();
    }
    cluster.snapshot(taking("/shared", "s")).await.unwrap();
    sleep(LEASE).await;
    let figures = async |cluster: &Cluster| {
        [cluster.du("/").await.0, cluster.du("/shared").await.0, cluster.du("/shared/.snapshot").await.0]
    };
    let right = [8000 + PAGE_ROWS as u64, 5000, 5000];
    assert_eq!(figures(&cluster).await, right);

    cluster.transact(|tx| inflate(tx, MIB)).await;
    assert_eq!(figures(&cluster).await[1..], [5000 + MIB; 2]);
    cluster.data.set_silent(true);
    cluster.restart().await;
    sleep(5 * SECOND).await;
    cluster.data.set_silent(false);
    sleep(LEASE).await;
    assert_eq!(figures(&cluster).await, right);
    assert_eq!(cluster.fsck().await, Vec::<String>::new());
}
