//! Imported directories. Whoever can write there may swap a file for a link or a FIFO at any time, and the NAS may
//! hang.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak, mpsc};
use std::{iter, thread};

use bytes::Bytes;
use fanfs_control::{MountEvidence, RemoteFault, Stamp};
use fanfs_rt::rng::HashMap;
use parking_lot::Mutex;
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags, openat2,
    statx,
};
use rustix::io::Errno;
use tokio::sync::{Semaphore, oneshot};

use super::in_time;

/// The most threads for one imported directory. A call that hangs keeps its thread, so each may have only a share.
const THREADS_PER_DIRECTORY_MAX: usize = 32;
const THREADS_MAX: usize = 512;

/// Runs blocking calls on threads of their own: tokio's pool serves the drives, is waited for at exit, and panics
/// if the system has no thread to give.
pub struct Directories {
    threads: Arc<Semaphore>,
    shares: Mutex<HashMap<Bytes, Weak<Semaphore>>>,
    idle: Arc<IdleThreads>,
}

type Call = Box<dyn FnOnce() + Send>;
/// The threads that await a call, since starting one costs more than listing a small directory. Each ends when its
/// sender is dropped.
type IdleThreads = Mutex<Vec<mpsc::SyncSender<Call>>>;

impl Default for Directories {
    fn default() -> Self {
        Self {
            threads: Arc::new(Semaphore::new(THREADS_MAX)),
            shares: Mutex::default(),
            idle: Arc::default(),
        }
    }
}

fn next_call(idle: &Weak<IdleThreads>) -> Option<Call> {
    let (sender, receiver) = mpsc::sync_channel(1);
    match &mut *idle.upgrade()?.lock() {
        idle if idle.len() < THREADS_PER_DIRECTORY_MAX => idle.push(sender),
        _ => return None,
    }
    receiver.recv().ok()
}

impl Directories {
    /// Runs `work` on a thread. It opens `root` afresh, so that a NAS can be unmounted and mounted again. `work` cannot
    /// be stopped, but nobody waits for it beyond 30 s.
    pub async fn run<T: Send + 'static>(
        &self,
        root: &Bytes,
        work: impl FnOnce(&Directory) -> Result<T, RemoteFault> + Send + 'static,
    ) -> Result<T, RemoteFault> {
        in_time(0, async {
            let permits =
                (self.share(root).acquire_owned().await, self.threads.clone().acquire_owned().await);
            let (root, (sender, receiver)) = (root.clone(), oneshot::channel());
            self.start(Box::new(move || {
                let _ = sender.send(Directory::open(&root).and_then(|directory| work(&directory)));
                drop(permits);
            }))?;
            receiver.await.map_err(RemoteFault::away)?
        })
        .await
    }

    fn start(&self, first: Call) -> Result<(), RemoteFault> {
        let waiting = self.idle.lock().pop();
        if let Some(thread) = waiting {
            return thread.send(first).map_err(RemoteFault::away);
        }
        let idle = Arc::downgrade(&self.idle);
        let serve =
            move || iter::once(first).chain(iter::from_fn(|| next_call(&idle))).for_each(|call| call());
        thread::Builder::new().name("fanfs-source".into()).spawn(serve).map(drop).map_err(RemoteFault::away)
    }

    fn share(&self, root: &Bytes) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        shares.get(root).and_then(Weak::upgrade).unwrap_or_else(|| {
            shares.retain(|_, share| share.strong_count() > 0);
            let share = Arc::new(Semaphore::new(THREADS_PER_DIRECTORY_MAX));
            shares.insert(Bytes::copy_from_slice(root), Arc::downgrade(&share));
            share
        })
    }
}

pub struct Directory(OwnedFd);

impl Directory {
    /// Opens `root`, which must have no symbolic link in it either, or one could be put in its place.
    fn open(root: &[u8]) -> Result<Self, RemoteFault> {
        if !root.starts_with(b"/") {
            return Err(RemoteFault::bad("the path is not absolute"));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match openat2(CWD, root, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Err(Errno::NOENT) => Err(unmounted("the imported directory is missing")),
            opened => Ok(Self(opened?)),
        }
    }

    /// Runs `call`. A file is taken for missing or changed only in a directory that is seen to be mounted.
    pub fn if_mounted<T>(
        &self,
        mount_evidence: &MountEvidence,
        call: impl Fn(&Self) -> Result<T, RemoteFault>,
    ) -> Result<T, RemoteFault> {
        match call(self) {
            // Once more, since it may have been mounted only just now.
            Err(RemoteFault::Bad { .. }) => self.check_mounted(mount_evidence).and_then(|()| call(self)),
            outcome => outcome,
        }
    }

    fn check_mounted(
        &self,
        MountEvidence { top_inode, mount_point }: &MountEvidence,
    ) -> Result<(), RemoteFault> {
        match *top_inode {
            Some(inode) if status(&self.0).map_err(RemoteFault::away)?.stx_ino != inode => {
                return Err(unmounted("another directory is in the place of the imported one"));
            }
            None if self.is_empty().map_err(RemoteFault::away)? => {
                return Err(unmounted("the imported directory is empty"));
            }
            Some(_) | None => {}
        }
        let Some(path) = mount_point else { return Ok(()) };
        match again_if_stale(|| status(self.open_beneath(path, OFlags::PATH)?)) {
            // Linux tells this from 5.8 on.
            Ok(found) if !found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) => Ok(()),
            Ok(found) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => Ok(()),
            _ => Err(unmounted("a directory around it is no longer a mount point")),
        }
    }

    fn is_empty(&self) -> Result<bool, Errno> {
        for entry in Dir::new(self.open_beneath(b"", OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            if ![c".", c".."].contains(&entry?.file_name()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Opens `path` for reading or as `O_PATH`. An empty path is the directory itself. Access times are kept where that
    /// is allowed.
    pub fn open_beneath(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
        let path = if path.is_empty() { b"." } else { path };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let open = |flags| openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
        if flags.contains(OFlags::PATH) {
            return open(flags);
        }
        let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY;
        match open(flags | OFlags::NOATIME) {
            Err(Errno::PERM) => open(flags),
            opened => opened,
        }
    }

    /// Whether `path` is a regular file with this stamp. It is not opened, which a device would notice.
    pub fn check(&self, path: &[u8], stamp: &Stamp) -> Result<(), RemoteFault> {
        compare(&again_if_stale(|| status(self.open_beneath(path, OFlags::PATH)?))?, stamp)
    }

    /// Reads all of `range`, from the version of the file that has this stamp.
    pub fn read(&self, path: &[u8], stamp: &Stamp, range: Range<u64>) -> Result<Bytes, RemoteFault> {
        self.check(path, stamp)?;
        let file = File::from(self.open_beneath(path, OFlags::RDONLY)?);
        let mut data = vec![0; (range.end - range.start) as usize];
        let read = file.read_exact_at(&mut data, range.start);
        // Times change before bytes do, and never change back.
        compare(&status(&file)?, stamp)?;
        read.map(|()| data.into()).map_err(RemoteFault::from)
    }
}

fn unmounted(sign: &str) -> RemoteFault {
    RemoteFault::away(format!("{sign}; is it mounted?"))
}

/// Repeats a call that fails with ESTALE. An NFS client learns that a name it has cached is gone by failing once.
pub(super) fn again_if_stale<T>(call: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    call().or_else(|error| if error == Errno::STALE { call() } else { Err(error) })
}

/// Reads a file's status from the NAS itself, not from the client's cache of attributes.
fn status(file: impl AsFd) -> Result<Statx, Errno> {
    statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)
}

fn compare(status: &Statx, stamp: &Stamp) -> Result<(), RemoteFault> {
    let is_regular = FileType::from_raw_mode(status.stx_mode.into()) == FileType::RegularFile;
    if is_regular && Stamp::of_file(status) == stamp.bare() { Ok(()) } else { Err(RemoteFault::changed()) }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::symlink;
    use std::path::Path;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use futures_util::future::join_all;

    use super::*;

    fn stamp(path: &Path) -> Stamp {
        Stamp::of_file(&status(File::open(path).unwrap()).unwrap())
    }

    fn name(path: &Path) -> Bytes {
        Bytes::copy_from_slice(path.as_os_str().as_bytes())
    }

    fn is_bad<T>(outcome: Result<T, RemoteFault>) -> bool {
        matches!(outcome, Err(RemoteFault::Bad { .. }))
    }

    #[test]
    fn nothing_leads_out_of_the_directory() {
        let home = tempfile::tempdir().unwrap();
        let home = home.path().canonicalize().unwrap();
        let (root, outside) = (home.join("root"), home.join("outside"));
        fs::create_dir(&root).unwrap();
        fs::write(&outside, "text").unwrap();
        symlink(&outside, root.join("link")).unwrap();
        symlink(&home, root.join("swapped")).unwrap();
        rustix::fs::mknodat(CWD, root.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        let directory = Directory::open(&name(&root)).unwrap();
        for path in [&b"link"[..], b"swapped/outside", b"../outside", &name(&outside), b"fifo", b"", b"a\0"] {
            assert!(is_bad(directory.read(path, &stamp(&outside), 0..4)), "{path:?}");
        }
        assert!(is_bad(Directory::open(&name(&root.join("swapped")))));
        assert!(is_bad(Directory::open(b".")));
    }

    #[test]
    fn only_the_stamped_version_is_read() {
        let home = tempfile::tempdir().unwrap();
        let (root, path) = (home.path().canonicalize().unwrap(), home.path().join("f"));
        fs::write(&path, "first").unwrap();
        let (directory, first) = (Directory::open(&name(&root)).unwrap(), stamp(&path));
        assert_eq!(directory.read(b"f", &first, 1..4).unwrap(), "irs");
        assert!(is_bad(directory.read(b"f", &first, 1..6)));

        let modified = fs::metadata(&path).unwrap().modified().unwrap();
        // Longer than a tick of the file system's clock.
        std::thread::sleep(Duration::from_millis(20));
        fs::write(&path, "other").unwrap();
        File::open(&path).unwrap().set_modified(modified).unwrap();
        assert_eq!(directory.read(b"f", &first, 1..4), Err(RemoteFault::changed()));
        fs::remove_file(&path).unwrap();
        assert!(is_bad(directory.check(b"f", &first)));
    }

    #[test]
    fn a_file_is_missing_only_from_a_directory_that_is_mounted() {
        let home = tempfile::tempdir().unwrap();
        let home = home.path().canonicalize().unwrap();
        let (root, aside) = (home.join("nas"), home.join("aside"));
        fs::create_dir_all(root.join("inner")).unwrap();
        fs::write(root.join("inner/f"), "text").unwrap();
        let stamp = stamp(&root.join("inner/f"));
        let top_inode = Some(status(File::open(&root).unwrap()).unwrap().stx_ino);
        let known = MountEvidence { top_inode, mount_point: None };
        let (old, nested) =
            (MountEvidence::default(), MountEvidence { top_inode, mount_point: Some("inner".into()) });
        let verdicts = || {
            [&known, &old, &nested].map(|mount_evidence| {
                let check = |directory: &Directory| directory.check(b"inner/f", &stamp);
                match Directory::open(&name(&root))
                    .and_then(|directory| directory.if_mounted(mount_evidence, check))
                {
                    Ok(()) => "good",
                    outcome => {
                        if is_bad(outcome) {
                            "bad"
                        } else {
                            "away"
                        }
                    }
                }
            })
        };
        fs::rename(&root, &aside).unwrap();
        assert_eq!(verdicts(), ["away"; 3]);
        fs::create_dir(&root).unwrap();
        assert_eq!(verdicts(), ["away"; 3]);
        fs::rename(&aside, &root).unwrap();
        assert_eq!(verdicts(), ["good"; 3]);
        fs::remove_file(root.join("inner/f")).unwrap();
        assert_eq!(verdicts(), ["bad", "bad", "away"]);
        fs::remove_dir(root.join("inner")).unwrap();
        assert_eq!(verdicts(), ["bad", "away", "away"]);
    }

    #[tokio::test]
    #[expect(clippy::await_holding_lock, reason = "the held lock is what makes the threads hang")]
    async fn a_directory_that_hangs_takes_only_its_share_of_threads() {
        let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [hung, healthy] = homes.each_ref().map(|home| name(&home.path().canonicalize().unwrap()));
        let (directories, gate) = (Directories::default(), Arc::new(Mutex::new(())));
        let (started, _closed) = (Arc::new(AtomicUsize::new(0)), gate.lock());
        let calls = (0..THREADS_MAX + 1).map(|_| {
            let (gate, started) = (gate.clone(), started.clone());
            directories.run(&hung, move |_| {
                started.fetch_add(1, Ordering::SeqCst);
                drop(gate.lock());
                Ok(())
            })
        });
        tokio::time::pause();
        assert!(join_all(calls).await.iter().all(|call| matches!(call, Err(RemoteFault::Away { .. }))));
        tokio::time::resume();
        assert_eq!(directories.run(&healthy, |_| Ok(7)).await, Ok(7));
        assert!(started.load(Ordering::SeqCst) <= THREADS_PER_DIRECTORY_MAX);
    }
}
