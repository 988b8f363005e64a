//! A job that never syncs: it writes a file and closes it, and then another machine or a snapshot must have it whole.

use std::sync::Arc;

use fanfs_mds::harness::{SECOND, SEGMENT_BYTES};
use fanfs_rt::rng::{one_in, pick, within};
use fanfs_xdr::nfs4::Status;
use futures_util::future::join_all;
use tracing::info;

use super::client::{File, Machine};
use super::model::{Contents, any_range, runs, windows};
use super::sleep_up_to;
use super::versions::{delete_snapshot, take_snapshot};

const DIRECTORY: &str = "/closing";
const PATH: &str = "/closing/file";
const SNAPSHOT: &str = "closed";

pub struct Closer {
    machines: Vec<Arc<Machine>>,
    contents: Contents,
}

impl Closer {
    pub async fn new(machines: &[Arc<Machine>]) -> Self {
        machines[0].make_directory(DIRECTORY).await;
        Self { machines: machines.to_vec(), contents: Contents::empty() }
    }

    /// Opens the file on one machine, or on all with O_TRUNC as the ranks of a job do.
    async fn open(&mut self, writer: usize) -> Vec<Arc<File>> {
        let writers = match within(0..4) {
            0 | 1 => return vec![self.machines[writer].open_to_write(PATH).await],
            2 => &self.machines[writer..=writer],
            _ => &self.machines[..],
        };
        self.contents = Contents::empty();
        // Linux's open waits for its own machine's dirty pages before it truncates.
        join_all(writers.iter().map(|machine| machine.sync_path(PATH))).await;
        join_all(writers.iter().map(|machine| machine.open_emptied(PATH))).await
    }

    async fn write_and_close(&mut self, writer: usize) -> Result<(), Status> {
        let files = self.open(writer).await;
        sleep_up_to(pick(&[0, 0, 1, 7]) * SECOND).await;
        for _ in 0..within(1..=4) {
            let range = any_range();
            let data = vec![within(1..=255); (range.end - range.start) as usize];
            info!("{PATH} gets {:#x} at {range:x?}", data[0]);
            files[(range.start / SEGMENT_BYTES) as usize % files.len()].buffer(range.start, &data).await;
            self.contents.write(range.start, &data);
        }
        join_all(files.iter().map(|file| file.try_close())).await.into_iter().collect()
    }

    async fn check(&self, reader: &Arc<Machine>, path: &str) {
        info!("{:?} reads {path}", reader.host);
        let file = reader.open_to_read(path).await;
        // It would read its own dirty pages from its cache.
        file.sync_data().await;
        assert_eq!(file.stat().await.1, self.contents.size, "the size of {path} after close");
        for window in windows() {
            let read = file.read(window.start, (window.end - window.start) as usize).await.expect("a read");
            let closed = self.contents.read(&window);
            assert!(
                read == closed,
                "{path} at {window:x?} reads {:?} after close, not {:?}",
                runs(&read),
                runs(closed)
            );
        }
        file.close().await;
    }

    /// Runs one round. Gives the error of a `close` that failed, after which the file begins anew.
    pub async fn round(&mut self) -> Result<(), Status> {
        let writer = within(0..self.machines.len());
        info!("{:?} writes {PATH}", self.machines[writer].host);
        if let Err(error) = self.write_and_close(writer).await {
            self.machines[writer].remove(PATH).await;
            self.contents = Contents::empty();
            return Err(error);
        }
        let reader = &self.machines[(writer + 1) % self.machines.len()];
        if one_in(3) && take_snapshot(DIRECTORY, SNAPSHOT).await {
            self.check(reader, &format!("{DIRECTORY}/.snapshot/{SNAPSHOT}/file")).await;
            delete_snapshot(DIRECTORY, SNAPSHOT).await;
        } else {
            self.check(reader, PATH).await;
        }
        Ok(())
    }

    pub async fn remove_files(&self) {
        self.machines[0].open(PATH).await.close().await;
        self.machines[0].remove(PATH).await;
        self.machines[0].remove(DIRECTORY).await;
    }
}
