//! Numbered files that many objects share, of which a bounded few stay open.

use std::io;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::disk::{Disk, IfMissing};

pub struct OpenFiles<D: Disk> {
    disk: D,
    name_of: fn(u64) -> String,
    /// The least recently used comes first.
    open: Mutex<LinkedHashMap<u64, D::File>>,
    open_max: usize,
}

impl<D: Disk> OpenFiles<D> {
    pub fn new(disk: D, name_of: fn(u64) -> String, open_max: usize) -> Self {
        Self { disk, name_of, open: Mutex::default(), open_max }
    }

    /// The file that has the name now, and its length.
    pub async fn get(&self, number: u64, if_missing: IfMissing) -> io::Result<(D::File, u64)> {
        let known = self.open.lock().to_back(&number).cloned();
        if let Some(file) = known {
            let status = self.disk.status(&file)?;
            if status.is_linked {
                return Ok((file, status.length));
            }
        }
        let file = self.disk.open(&(self.name_of)(number), if_missing).await?;
        let length = self.disk.status(&file)?.length;
        let mut open = self.open.lock();
        open.insert(number, file.clone());
        if open.len() > self.open_max {
            open.pop_front();
        }
        Ok((file, length))
    }
}
