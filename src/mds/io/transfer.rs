//! CLONE and COPY: sharing what lines up, and having the data servers pull the rest.

use fanfs_control::{PULL_BYTES_MAX, Sought};
use fanfs_layout::DataHandle;

use super::DataPath;
use crate::error::FsError;
use crate::objects::{Access, Piece, Transfer};

/// What one step of a transfer has done.
struct Step {
    length: u64,
    pulled_bytes: u64,
}

impl DataPath {
    /// Returns how many bytes are done and stable. That is all of them, unless `pulled_bytes_max` ends
    /// it early. Both files must have just been refreshed.
    pub async fn transfer(&self, transfer: Transfer, pulled_bytes_max: u64) -> Result<u64, FsError> {
        let (mut done, mut pulled_bytes) = (0, 0);
        while done < transfer.length && pulled_bytes < pulled_bytes_max {
            let step = self.insist_on_room(|| self.step(transfer.after(done))).await?;
            done += step.length;
            pulled_bytes += step.pulled_bytes;
        }
        if done > 0 {
            let Transfer { target, target_offset, as_root, .. } = transfer;
            self.refresh(target).await?;
            // A hole at the end of a transfer has lengthened no object.
            let end = target_offset + done;
            self.fs
                .commit(|tx| {
                    if end > tx.inode(target)?.size() {
                        tx.truncate(target, end, as_root).map(drop)
                    } else {
                        Ok(())
                    }
                })
                .await?;
        }
        Ok(done)
    }

    async fn step(&self, transfer: Transfer) -> Result<Step, FsError> {
        let Transfer { source, source_offset, target, target_offset, as_root, .. } = transfer;
        let (length, fences) = self.fs.commit(|tx| tx.objects().share_pieces(transfer)).await?;
        if length > 0 {
            self.fs.wait_for(&fences).await;
            return Ok(Step { length, pulled_bytes: 0 });
        }
        let piece = self.fs.attempt(|tx| Piece::first_of(tx, transfer)).await?;
        // Bytes beyond the length last heard were written after this operation began.
        let stored =
            piece.source.as_ref().map_or(0, |segment| segment.object.length.saturating_sub(piece.skipped));
        // Asked even if nothing is stored: a lost object must not pass for a hole.
        let data = match piece.source {
            Some(_) => {
                self.seek_in_segment(source, source_offset, Sought::Data).await?.filter(|_| stored > 0)
            }
            None => None,
        };
        if data != Some(source_offset) {
            let length = data.map_or(piece.length, |data| piece.length.min(data - source_offset));
            self.deallocate(target, target_offset..target_offset + length, as_root).await?;
            return Ok(Step { length, pulled_bytes: 0 });
        }
        // The target first: if the two are one segment, opening it can change its object.
        let (to, from) = self
            .fs
            .commit(|tx| {
                let to = tx.grant(target, target_offset, Access::write(as_root))?;
                Ok((to, tx.grant(source, source_offset, Access::READ)?))
            })
            .await?;
        from.first().handle.object.ok_or(FsError::Wait)?;
        let length = piece.length.min(stored).min(PULL_BYTES_MAX);
        let pull = |target: DataHandle| {
            let local = from.routes().iter().find(|route| route.handle.drive == target.drive);
            self.pull((target, target_offset), (local.unwrap_or(&from.first()).handle, source_offset), length)
        };
        // The next grant knows whether there is room elsewhere.
        self.on_every_replica(&to, pull)
            .await
            .map_err(|error| if error == FsError::NoSpace { FsError::Wait } else { error })?;
        Ok(Step { length, pulled_bytes: length })
    }
}
