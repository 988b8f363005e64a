//! Keeping out of a copy those whom the folders above its original keep out.

use fanfs_control::acl::Memberships;
use fanfs_control::import::{Gate, Item};

use super::merge::Place;
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;

impl Core {
    /// For a folder that does not have the attributes of its `original`: the gate that its entries have to keep in
    /// its place, if it lets in anyone whom that does not.
    pub(super) fn open_gate(&mut self, place: &Place, original: &Item) -> Result<Option<Gate>, FsError> {
        let Some(inode) = self.surviving(place.folder)? else { return Ok(None) };
        Ok(Gate::of(original).filter(|gate| !gate.is_kept_by(&inode.as_item())))
    }
}

impl MetadataServer {
    /// As [`Item::confine`], with the groups that this machine knows. A user whom it does not know gets less.
    pub(super) async fn confine(&self, item: &mut Item, gates: &[Gate]) -> anyhow::Result<Option<String>> {
        let mut known = Memberships::default();
        for uid in item.users_at(gates) {
            known.0.extend(self.groups.surely_of(uid).await?.map(|groups| (uid, groups)));
        }
        Ok(item.confine(gates, &known))
    }
}
