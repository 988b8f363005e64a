//! What is still to happen to an object, and what keeps that from happening, in words for `info` and `status`.

use fanfs_layout::Destination;

use super::Rank;
use super::goal::Goal;
use crate::cluster::Zone;
use crate::core::Core;
use crate::data::{Object, Site, Wish};

impl Core {
    pub fn pending(&self, object: &Object) -> Vec<String> {
        let goal = Goal::of(object);
        let target = match &object.wanted.destination {
            Destination::Bucket(bucket) if object.is_sealed() => format!("bucket {bucket}"),
            destination => Zone::for_writing(destination).to_string(),
        };
        let durable = match object.rank {
            Some(Rank::OneCopy | Rank::TwoCopies | Rank::ThreeCopies) => {
                Some(format!("make up {} copies", goal.copies))
            }
            Some(Rank::Undrained) => Some(format!("drain to {target}")),
            Some(Rank::Misplaced) if goal.copies == 0 => Some("drop copies".to_owned()),
            Some(Rank::Misplaced) => Some(format!("settle in {target}")),
            Some(Rank::Uncached | Rank::Unstaged | Rank::Lost) | None => None,
        };
        let cached = object
            .unmet_wishes(&self.cluster)
            .into_iter()
            .map(|wish| format!("cache on {}", wish.place.zone()));
        let obstacle = self.placing_obstacle(object).map(|obstacle| format!("blocked: {obstacle}"));
        durable.into_iter().chain(cached).chain(obstacle).collect()
    }

    /// Why no drive of `zone` can take a copy.
    pub fn lack_in(&self, zone: Zone) -> String {
        match self.cluster.has_drives_in(zone) {
            true => format!("{zone} has no drive that serves, has room and would add a copy"),
            false => format!("there is no {zone}"),
        }
    }

    fn site_obstacle(&self, site: &Site) -> Option<String> {
        if matches!(site, Site::Bucket { name, .. } if !self.mover.remotes.buckets.contains_key(name)) {
            return Some(format!("{site} is not in the configuration"));
        }
        let name = site.to_string();
        self.mover
            .remotes
            .troubles(self.now)
            .any(|(other, _)| other == name)
            .then(|| format!("{site} does not answer"))
    }

    fn source_obstacle(&self, object: &Object) -> Option<String> {
        match object.sound_site() {
            _ if object.rank == Some(Rank::Lost) => Some("no good copy is left".to_owned()),
            _ if !self.serving_copies(object).is_empty() => None,
            Some(site) if self.mover.remotes.refusal(object.id, self.now).is_some() => {
                Some(format!("{site} refuses its key, which may have to be restored"))
            }
            Some(site) => self.site_obstacle(site),
            None => object.is_sealed().then(|| "no drive with a copy serves".to_owned()),
        }
    }

    pub fn obstacle_to(&self, object: &Object, wish: &Wish) -> Option<String> {
        let is_arriving = || self.mover.is_busy(object.id);
        let lack = || {
            (!is_arriving() && self.room_for_cached(object, wish).is_none())
                .then(|| self.lack_in(wish.place.zone()))
        };
        self.source_obstacle(object).or_else(lack)
    }

    /// Leaves out the lack of a failure domain for a missing copy, which has a warning of its own.
    pub fn placing_obstacle(&self, object: &Object) -> Option<String> {
        let (rank, goal) = (object.rank?, Goal::of(object));
        let bucket_obstacle = || self.site_obstacle(&Site::bucket(goal.upload?));
        if let Some(obstacle) = self.source_obstacle(object).or_else(bucket_obstacle) {
            return Some(obstacle);
        }
        let mut settled = object.durable_drives();
        settled.retain(|&drive| self.cluster.keeps(drive) && self.cluster.lies_in(drive, goal.zone));
        let zone = Zone::for_writing(&object.wanted.destination);
        let is_moving = matches!(rank, Rank::Undrained | Rank::Misplaced) && settled.len() < goal.copies;
        let is_uploading = goal.upload.is_some() && !settled.is_empty();
        if is_moving && !is_uploading && self.room_for_durable(object, zone, &settled).is_none() {
            return Some(self.lack_in(zone));
        }
        object.unmet_wishes(&self.cluster).into_iter().find_map(|wish| self.obstacle_to(object, wish))
    }
}
