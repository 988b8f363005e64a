//! `stage` and `unstage`: cached copies ahead of a job.
//!
//! The tree is walked three times: to see whether it fits, to leave the wishes for the mover, and to see them met.
//! Whatever comes in later may evict what came first, so the last walk is repeated until it has not had to wait.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::{Meter, POLL_INTERVAL};
use crate::clock;
use crate::control::StageTarget;
use crate::control::reports::TaskReport;
use crate::layout::{FileId, Timestamp};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::{Cause, Object, Place, Wish};
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;

const PERIOD_MAX: Duration = Duration::from_hours(3650 * 24);
/// Outlasts a node's restart.
const OBSTACLE_PATIENCE: Duration = Duration::from_secs(15);

/// How the files of one page stand.
#[derive(Default)]
struct Survey {
    staged_bytes: u64,
    is_pending: bool,
    being_written: u64,
    /// The wish has gone: by eviction or expiry, or since the file is new.
    unwished: u64,
    obstacle: Option<String>,
}

impl Core {
    fn objects_of(&mut self, file: FileId) -> Result<Vec<Object>, FsError> {
        let Some(inode) = self.surviving(file)? else { return Ok(Vec::new()) };
        Ok(self.tables.segments(&inode)?.into_iter().map(|segment| segment.object).collect())
    }

    /// Says whether `change` always succeeded.
    fn change_objects(
        &mut self,
        files: &[FileId],
        change: impl Fn(&mut Object) -> bool,
    ) -> Result<bool, FsError> {
        let mut succeeded = true;
        for &file in files {
            for mut object in self.objects_of(file)? {
                succeeded &= change(&mut object);
                self.put_object(&mut object)?;
            }
            self.tables.keep();
        }
        self.mover.wake();
        Ok(succeeded)
    }

    fn survey_staging(&mut self, files: &[FileId], wishes: &[Wish]) -> Result<Survey, FsError> {
        let mut survey = Survey::default();
        for &file in files {
            let Some(is_closed) = self.seal_unless_written(file)? else {
                survey.is_pending = true;
                continue;
            };
            let objects = self.objects_of(file)?;
            survey.being_written += u64::from(!is_closed && objects.iter().any(|object| !object.is_sealed()));
            for object in objects.iter().filter(|object| is_closed || object.is_sealed()) {
                for wish in wishes {
                    if object.is_sealed() && object.meets(wish, &self.cluster) {
                        survey.staged_bytes += object.allocated_bytes;
                    } else if object.wishes.iter().any(|it| it.place == wish.place && it.expiry().is_some()) {
                        survey.is_pending = true;
                        survey.obstacle = survey.obstacle.or_else(|| self.obstacle_to(object, wish));
                    } else {
                        survey.unwished += 1;
                    }
                }
            }
        }
        Ok(survey)
    }
}

impl MetadataServer {
    /// Gives the bytes of all the copies that are asked for.
    async fn check_fit(&self, top: &Inode, wishes: &[Wish]) -> anyhow::Result<u64> {
        let (total, missing) =
            (&AtomicU64::new(0), &Vec::from_iter(wishes.iter().map(|_| AtomicU64::new(0))));
        let count = |files: Vec<FileId>| async move {
            let count = |core: &mut Core| {
                for object in
                    files.iter().map(|&file| core.objects_of(file)).collect::<Result<Vec<_>, _>>()?.concat()
                {
                    for (wish, missing) in wishes.iter().zip(missing) {
                        let is_missing = !object.meets(wish, &core.cluster);
                        total.fetch_add(object.allocated_bytes, Ordering::Relaxed);
                        missing.fetch_add(object.allocated_bytes * u64::from(is_missing), Ordering::Relaxed);
                    }
                }
                Ok(())
            };
            Ok(self.in_turn(count).await?)
        };
        self.for_each_page(top, count).await?;
        self.eventually(|core| if core.cluster.is_unsure(core.now) { Err(FsError::Wait) } else { Ok(()) })
            .await?;
        let core = self.lock();
        for (wish, missing) in wishes.iter().zip(missing) {
            let (zone, missing) = (wish.place.zone(), missing.load(Ordering::Relaxed));
            let room = core.cluster.room_bytes(zone, core.now);
            ensure!(
                core.cluster.has_drives_in(zone),
                "there is no {zone}; `fanfs status` lists the nodes and their tiers"
            );
            ensure!(
                missing <= room,
                "it needs {} on {zone}, whose drives that serve have room for {}",
                HumanBytes(missing),
                HumanBytes(room)
            );
        }
        Ok(total.load(Ordering::Relaxed))
    }

    /// Waits until nothing of a page is pending, and says whether it had to.
    async fn await_staging(
        &self,
        (files, wishes): (&[FileId], &[Wish]),
        show: impl Fn(u64),
    ) -> anyhow::Result<(Survey, bool)> {
        let (mut has_waited, mut last_change) = (false, (0, Instant::now()));
        loop {
            let survey = self.in_turn(|core| core.survey_staging(files, wishes)).await?;
            show(survey.staged_bytes);
            match &survey.obstacle {
                _ if !survey.is_pending => return Ok((survey, has_waited)),
                Some(obstacle) if survey.staged_bytes == last_change.0 => {
                    ensure!(
                        last_change.1.elapsed() < OBSTACLE_PATIENCE,
                        "{obstacle}. Staging goes on by itself when it can"
                    );
                }
                _ => last_change = (survey.staged_bytes, Instant::now()),
            }
            has_waited = true;
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn stage(
        &self,
        path: &[u8],
        target: StageTarget,
        period: Duration,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        ensure!(period <= PERIOD_MAX, "data can be staged for ten years at most");
        let top = self.named(path).await?;
        let until = Timestamp::from(clock::paced_now::<SystemTime>() + period);
        let places = match target {
            StageTarget::Tier(tier) => vec![Place::Tier(tier)],
            StageTarget::Nodes(nodes) => nodes.0.into_iter().map(Place::Node).collect(),
        };
        let wishes =
            &Vec::from_iter(places.into_iter().map(|place| Wish { place, cause: Cause::Staged { until } }));
        meter.set("measuring", 0, 0);
        let total = self.check_fit(&top, wishes).await?;
        meter.set("staging", 0, total);
        let ask = |files: Vec<FileId>| async move {
            let ask = |object: &mut Object| wishes.iter().all(|wish| object.stage(&wish.place, until));
            let has_room = self.in_turn(|core| core.change_objects(&files, ask)).await?;
            ensure!(has_room, "a file is staged in too many places; `fanfs unstage` it first");
            Ok(())
        };
        self.for_each_page(&top, ask).await?;
        loop {
            let ([staged, being_written, unwished], has_waited) =
                (&[const { AtomicU64::new(0) }; 3], &AtomicBool::new(false));
            let watch = |files: Vec<FileId>| async move {
                let show = |bytes: u64| {
                    meter.set("staging", total.min(staged.load(Ordering::Relaxed) + bytes), total)
                };
                let (survey, waited) = self.await_staging((&files, wishes), show).await?;
                staged.fetch_add(survey.staged_bytes, Ordering::Relaxed);
                being_written.fetch_add(survey.being_written, Ordering::Relaxed);
                unwished.fetch_add(survey.unwished, Ordering::Relaxed);
                has_waited.fetch_or(waited, Ordering::Relaxed);
                Ok(())
            };
            self.for_each_page(&top, watch).await?;
            match [staged, being_written, unwished].map(|count| count.load(Ordering::Relaxed)) {
                [_, _, count @ (1..)] => {
                    bail!("{count} segments were evicted, expired or added meanwhile, and are not staged")
                }
                [_, count @ (1..), _] => bail!(
                    "{count} files are open for writing. What they hold now is staged once they are closed"
                ),
                _ if has_waited.load(Ordering::Relaxed) => {}
                [bytes, ..] => {
                    let finding = format!(
                        "{} are staged for {}.",
                        HumanBytes(bytes),
                        humantime::format_duration(period)
                    );
                    return Ok(TaskReport { succeeded: true, findings: vec![finding] });
                }
            }
        }
    }

    pub(super) async fn unstage(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        meter.set("unstaging", 0, 0);
        let withdraw = |object: &mut Object| {
            object.wishes.0.retain(|wish| wish.expiry().is_none());
            true
        };
        let page = |files: Vec<FileId>| async move {
            Ok(self.in_turn(|core| core.change_objects(&files, withdraw)).await.map(drop)?)
        };
        self.for_each_page(&self.named(path).await?, page).await?;
        Ok(TaskReport { succeeded: true, findings: vec!["Its staged copies are being dropped.".into()] })
    }
}
