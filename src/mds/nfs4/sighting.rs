//! What a transaction has seen of the current file, for the ACCESS and GETATTR that follow its operation.
//!
//! They change nothing and belong to the same call, so they may as well have run in that transaction.

use std::sync::Arc;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{ClientId, Opcode};

use crate::error::FsError;
use crate::fs::Tx;
use crate::schema::Inode;

pub struct Sighting {
    pub inode: Arc<Inode>,
    /// Another client has a write delegation, and may know more.
    pub is_delegated: bool,
    /// The data servers know no more.
    pub is_current: bool,
}

impl Sighting {
    /// Looks at a file for `client`, after the transaction's last change of it.
    pub fn of(tx: &mut Tx, file: FileId, client: ClientId) -> Result<Self, FsError> {
        let inode = tx.inode(file)?;
        let is_delegated = tx.file_state(file)?.is_write_delegated_to_another(client);
        Ok(Self { is_delegated, is_current: tx.is_current(&inode)?, inode })
    }

    /// Says whether a sighting still holds for an operation.
    pub fn holds_for(opcode: Opcode) -> bool {
        matches!(opcode, Opcode::GetFh | Opcode::Access | Opcode::GetAttr)
    }
}
