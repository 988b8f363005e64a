//! A mount's readahead, which is set in sysfs and begins anew with every mount.

use std::fs;

use anyhow::Context;

use crate::cli::mounts::Mount;

/// The advised readahead: sixteen reads in flight. Data servers do no readahead of their own.
pub const ADVISED_KIB: u64 = 16_384;

fn setting(mount: &Mount) -> String {
    format!("/sys/class/bdi/{}/read_ahead_kb", mount.device)
}

pub fn current_kib(mount: &Mount) -> Option<u64> {
    fs::read_to_string(setting(mount)).ok()?.trim().parse().ok()
}

/// The name and text of a udev rule. The name sorts after `99-nfs.rules`, with which nfs-utils resets every NFS mount
/// to 128 KiB.
fn rule(volume: &str, kib: u64) -> (String, String) {
    let path = format!("/etc/udev/rules.d/99-readahead-fanfs-{}.rules", volume.replace(':', ""));
    let text = format!(
        "# Written by `fanfs doctor --fix`: the readahead for every mount of one fanfs volume.\n\
         SUBSYSTEM==\"bdi\", ACTION==\"add\", PROGRAM==\"/bin/grep -qE ' %k +{volume} ' /proc/fs/nfsfs/volumes\", \
         ATTR{{read_ahead_kb}}=\"{kib}\"\n"
    );
    (path, text)
}

/// Raises the readahead now, and installs a udev rule that does so at every mount. Returns the rule's path.
pub fn fix(mount: &Mount) -> anyhow::Result<String> {
    let volume = mount
        .volume
        .as_ref()
        .context("cannot tell which volume is mounted; run this outside the container")?;
    let kib = current_kib(mount).unwrap_or(0).max(ADVISED_KIB);
    let (setting, (path, text)) = (setting(mount), rule(volume, kib));
    fs::write(&setting, kib.to_string())
        .with_context(|| format!("cannot write {setting}; --fix needs root"))?;
    // udev reads only names that end in `.rules`.
    let draft = format!("{path}.new");
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).with_context(|| {
        format!("the readahead is raised until the next mount, but {path} cannot be written")
    })?;
    Ok(path)
}
