//! Which durable copies an object should have on drives, given its policy and its remote copy.

use fanfs_layout::{Destination, Tier};

use crate::cluster::Zone;
use crate::schema::{Object, Site};

pub struct Goal<'a> {
    pub copies: usize,
    pub zone: Zone<'a>,
    /// The bucket that it has yet to reach.
    pub upload: Option<&'a Tier>,
    /// The object's remote replica goes once the drives have theirs.
    pub leaves_remote: bool,
}

impl<'a> Goal<'a> {
    pub fn of(object: &'a Object) -> Self {
        let destination = &object.wanted.destination;
        let on_drives = Self {
            copies: object.wanted.copies as usize,
            zone: Zone::for_writing(destination),
            upload: None,
            leaves_remote: false,
        };
        match (destination, object.sound_site()) {
            (Destination::Unset, Some(Site::Source(_))) => Self { copies: 0, ..on_drives },
            (Destination::Bucket(wanted), Some(Site::Bucket { name, .. })) if name == wanted => {
                Self { copies: 0, ..on_drives }
            }
            // Its copies are not moved between tiers for the short time until the upload.
            (Destination::Bucket(wanted), site) => Self {
                copies: if site.is_some() { 1 } else { on_drives.copies },
                zone: Zone::Anywhere,
                upload: object.is_sealed().then_some(wanted),
                leaves_remote: false,
            },
            (Destination::Unset | Destination::Drives(_), _) => {
                Self { leaves_remote: object.remote.is_some(), ..on_drives }
            }
        }
    }
}
