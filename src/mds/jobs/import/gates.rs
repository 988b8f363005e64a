//! Keeping out of a copy those whom the directories above its original keep out.

use bytes::Bytes;
use fanfs_control::acl::Memberships;
use fanfs_control::import::{Gate, Item};
use fanfs_layout::FileId;

use super::items::bare_item;
use crate::error::FsError;
use crate::groups::Groups;
use crate::schema::ROOT;
use crate::txn::Txn;

/// Gives the gate of `original` if `directory`, which lacks its attributes, lets in anyone whom that keeps out. The
/// directory's entries then have to keep the gate in its place.
pub fn open_gate(txn: &mut Txn, directory: FileId, original: &Item) -> Result<Option<Gate>, FsError> {
    let Some(inode) = txn.find_inode(directory)? else { return Ok(None) };
    Ok(Gate::of(original).filter(|gate| !gate.is_kept_by(&bare_item(&inode))))
}

/// Gives the gates of the directories above `path`.
pub fn gates_above(txn: &mut Txn, path: &[Bytes]) -> Result<Vec<Gate>, FsError> {
    let (mut gates, mut directory) = (Vec::new(), ROOT);
    for name in path {
        let gate = Gate::of(&bare_item(&*txn.inode(directory)?));
        gates.extend(gate.filter(|gate| !gates.contains(gate)));
        directory = txn.entry(directory, name)?.ok_or(FsError::NotFound)?.file;
    }
    Ok(gates)
}

/// Does [`Item::confine`] with the groups that this machine knows. A user whom it does not know gets less.
pub async fn confine(groups: &Groups, item: &mut Item, gates: &[Gate]) -> anyhow::Result<Option<String>> {
    let mut known = Memberships::default();
    for uid in item.users_at(gates) {
        known.0.extend(groups.surely_of(uid).await?.map(|groups| (uid, groups)));
    }
    Ok(item.confine(gates, &known))
}
