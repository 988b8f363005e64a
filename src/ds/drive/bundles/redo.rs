//! What recovery does to the bundles.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;

use crate::disk::{Disk, Durability};
use crate::drive::identity::{BUNDLES, bundle_name, bundle_number};
use crate::drive::{Drive, DriveError};
use crate::journal::{Extent, Place, Redo};

#[derive(Default)]
pub struct BundleSteps {
    /// The journalled bytes of extents that are still in use.
    writes: BTreeMap<Place, Bytes>,
    vacated: Vec<Extent>,
}

impl BundleSteps {
    pub fn note(&mut self, redo: &Redo) {
        match redo {
            Redo::Bundle { extent, data, .. } if !data.is_empty() => {
                self.writes.insert(extent.start, data.clone());
            }
            Redo::Unbundle { extent, .. } => {
                self.writes.remove(&extent.start);
                self.vacated.push(*extent);
            }
            _ => {}
        }
    }
}

impl<D: Disk> Drive<D> {
    /// Frees the extents that were left, and what was written to bundles but never journalled.
    pub(in crate::drive) async fn free_bundles_again(&self, steps: &BundleSteps) -> Result<(), DriveError> {
        let end = self.table.lock().bundles_end();
        if let Some(file) = self.bundles.file(end.bundle()).await?
            && self.disk.status(&file)?.length > end.offset()
        {
            self.disk.truncate(&file, end.offset()).await?;
        }
        let names = match self.disk.names(BUNDLES).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names?,
        };
        for name in names {
            if let Some(later) = bundle_number(&name).filter(|&bundle| bundle > end.bundle()) {
                self.disk.remove(&bundle_name(later)).await?;
            }
        }
        // It may have been empty when the last one was begun.
        self.free_in_bundle(end.bundle() - 1, &[]).await?;
        self.free(steps.vacated.clone()).await
    }

    pub(in crate::drive) async fn write_bundles_again(&self, steps: BundleSteps) -> Result<(), DriveError> {
        for (start, data) in steps.writes {
            let file = self.bundles.file_to_fill(start.bundle()).await?;
            self.disk.write(&file, start.offset(), vec![data], Durability::Cached).await?;
        }
        Ok(())
    }
}
